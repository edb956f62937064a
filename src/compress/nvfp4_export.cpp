#include "compress/nvfp4_export.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "compress/engine_rules.h"
#include "compress/tensor_names.h"
#include "core/error.h"
#include "nn/tensor_table.h"

namespace nybble {
namespace {

constexpr const char* kSettings = "quantization_config";
constexpr const char* kModelOptFile = "hf_quant_config.json";

void append_scale(ExportedScale scale, Packing format, ShardWriter& writer) {
  const bool reciprocal = format == Packing::compressed_tensors;
  float stored = scale.value;
  if (scale.source != nullptr && scale.source->name.ends_with("_global_scale") == reciprocal) {
    stored = scale.source->floats().front();
  } else if (reciprocal) {
    stored = std::min(1 / scale.value, std::numeric_limits<float>::max());
  }
  writer.append(&stored, sizeof(stored));
}

/// The source's setting for an FP8 attention cache, or null.
Json cache_scheme(const Json& config) {
  const Json::json_pointer cache("/quantization_config/kv_cache_scheme");
  const bool fp8 = config.value(cache / "num_bits", Json()) == 8 &&
                   config.value(cache / "type", Json()) == "float";
  return fp8 ? config[cache] : Json();
}

void configure_modelopt(const std::vector<std::string>& ignored, DerivedCheckpoint& out) {
  // Loaders take the producer's name for the format's.
  const Json producer = {{"name", "modelopt"}, {"version", "0.49.0+nybble"}};
  const Json scheme = {
      {"dynamic", false}, {"num_bits", 4}, {"type", "float"}, {"group_size", kNvfp4Block}};
  const Json group = {
      {"input_activations", scheme}, {"weights", scheme}, {"targets", Json::array({"Linear"})}};
  Json settings = {{"config_groups", {{"group_0", group}}},
                   {"ignore", ignored},
                   {"quant_algo", "NVFP4"},
                   {"producer", producer},
                   {"quant_method", "modelopt"}};
  Json summary = {{"quant_algo", "NVFP4"},
                  {"kv_cache_quant_algo", nullptr},
                  {"group_size", kNvfp4Block},
                  {"exclude_modules", ignored}};
  if (const Json cache = cache_scheme(out.config()); !cache.is_null()) {
    settings["kv_cache_scheme"] = cache;
    summary["kv_cache_quant_algo"] = "FP8";
  }
  out.config()[kSettings] = settings;
  write_json(out.staging() / kModelOptFile, {{"producer", producer}, {"quantization", summary}});
}

Json compressed_tensors_group(bool input_scales, bool quantized_head) {
  const Json weights = {{"num_bits", 4},
                        {"type", "float"},
                        {"symmetric", true},
                        {"strategy", "tensor_group"},
                        {"group_size", kNvfp4Block},
                        {"dynamic", false}};
  Json inputs = weights;
  inputs["dynamic"] = "local";
  Json targets = Json::array({"Linear"});
  if (quantized_head) {
    targets.push_back(kHeadName);  // engines do not count it as a Linear
  }
  return {{"targets", targets},
          {"weights", weights},
          {"input_activations", input_scales ? inputs : Json()},
          {"format", "nvfp4-pack-quantized"}};
}

void configure_compressed_tensors(const std::vector<std::string>& ignored, const Json& group,
                                  DerivedCheckpoint& out) {
  // ModelOpt keeps a cache's scales under other names, or keeps none.
  const Json cache = cache_scheme(out.config());
  out.config()[kSettings] = {{"config_groups", {{"group_0", group}}},
                             {"format", "nvfp4-pack-quantized"},
                             {"ignore", ignored},
                             {"kv_cache_scheme", cache.contains("strategy") ? cache : Json()},
                             {"quant_method", "compressed-tensors"},
                             {"quantization_status", "compressed"}};
  out.omit(kModelOptFile);
}

}  // namespace

Packing format_named(std::string_view name) {
  require(name == "modelopt" || name == "compressed-tensors", "format is '", name,
          "': choose modelopt or compressed-tensors");
  return name == "modelopt" ? Packing::modelopt : Packing::compressed_tensors;
}

std::string_view packing_name(Packing packing) {
  constexpr std::array<std::string_view, 4> kNames = {"plain", "modelopt", "compressed-tensors",
                                                      "fp8"};
  return kNames[static_cast<size_t>(packing)];
}

void Nvfp4Export::declare(const std::string& module, Shape shape,
                          std::vector<TensorHeader>& headers) const {
  const bool modelopt = format == Packing::modelopt;
  const std::vector<int64_t> scalar = modelopt ? std::vector<int64_t>() : std::vector<int64_t>{1};
  headers.push_back(
      {module + (modelopt ? ".weight" : ".weight_packed"), "U8", {shape.rows, shape.cols / 2}});
  headers.push_back({module + ".weight_scale", "F8_E4M3", {shape.rows, shape.cols / kNvfp4Block}});
  headers.push_back(
      {module + (modelopt ? ".weight_scale_2" : ".weight_global_scale"), "F32", scalar});
  if (input_scales) {
    headers.push_back(
        {module + (modelopt ? ".input_scale" : ".input_global_scale"), "F32", scalar});
  }
}

void Nvfp4Export::append(const HostMatrix& matrix, ExportedScale global_scale,
                         ExportedScale input_scale, ShardWriter& writer) const {
  writer.append(matrix.data, matrix.data_bytes());
  writer.append(matrix.block_scales, matrix.scale_bytes());
  append_scale(global_scale, format, writer);
  if (input_scales) {
    append_scale(input_scale, format, writer);
  }
}

void Nvfp4Export::configure(const ModelConfig& model, const std::vector<WriteStep>& steps,
                            DerivedCheckpoint& out) const {
  std::set<std::string> plain;
  std::set<std::string> quantized;
  for (const WriteStep& step : steps) {
    for (const TensorHeader& tensor : step.outputs) {
      if (const std::optional<std::string> module = module_of_weight(tensor)) {
        (tensor.dtype == "U8" ? quantized : plain).insert(*module);
      }
    }
  }
  if (model.tied_head) {
    plain.insert(kHeadName);
  }
  if (format == Packing::modelopt) {
    configure_modelopt(ignore_patterns(plain, quantized, format), out);
    return;
  }
  std::vector<std::string> ignored = ignore_patterns(plain, quantized, format);
  const auto predicts = [&](const std::string& name) {
    return in_prediction_layer(name, model.layers);
  };
  if (std::ranges::any_of(plain, predicts) && std::ranges::none_of(quantized, predicts)) {
    ignored.emplace_back(R"(re:model\.decoder\..*)");  // SGLang's name for the prediction layer
  }
  configure_compressed_tensors(
      ignored, compressed_tensors_group(input_scales, quantized.contains(kHeadName)), out);
}

}  // namespace nybble
