#include "compress/engine_checks.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "compress/engine_rules.h"
#include "compress/model_files.h"
#include "compress/quantization_config.h"
#include "compress/tensor_names.h"
#include "core/error.h"
#include "format/settings.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBoth = "SGLang and vLLM";

/// Scales that differ by less than this have only been through a reciprocal.
constexpr float kScaleTolerance = 1e-6F;

/// Each linear layer's encoding, by name.
using Layers = std::map<std::string, Packing>;

bool is_nvfp4(Packing packing) {
  return packing == Packing::modelopt || packing == Packing::compressed_tensors;
}

std::string_view described(Packing packing) {
  if (is_nvfp4(packing)) {
    return packing == Packing::modelopt ? "NVFP4 in ModelOpt's format"
                                        : "NVFP4 in compressed-tensors' format";
  }
  return packing == Packing::fp8 ? "FP8" : "unquantized";
}

Layers stored_layers(const Checkpoint& checkpoint) {
  Layers layers;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const std::optional<std::string> module = module_of_weight(tensor);
    if (module && tensor.dtype == "U8") {
      layers[*module] = name.ends_with("_packed") ? Packing::compressed_tensors : Packing::modelopt;
    } else if (module && (tensor.float_encoding() || tensor.dtype == "F8_E4M3")) {
      layers[*module] = tensor.float_encoding() ? Packing::plain : Packing::fp8;
    }
  }
  return layers;
}

Layers intended_layers(const TensorTable& table, const QuantizationConfig& config) {
  Layers layers;
  for (const BlockSpec& block : table.blocks) {
    for (const TensorSpec& spec : block.tensors) {
      const std::string name = block.full_name(spec, spec.count - 1);
      if (!spec.is_vector()) {
        const bool plain = spec.role == Role::router || spec.role == Role::embedding;
        layers[name] = plain ? Packing::plain : config.meant_for(name);
      }
    }
  }
  return layers;
}

class Checker {
 public:
  explicit Checker(const fs::path& folder)
      : model_(folder / "config.json"),
        config_(folder),
        trunk_(model_.integer("num_hidden_layers", 0)) {}

  std::vector<Finding> run(const Checkpoint* checkpoint, const TensorTable* table) {
    for (const std::string& fault : config_.faults()) {
      add("config", kBoth, fault);
    }
    Layers layers;
    if (checkpoint != nullptr) {
      layers = stored_layers(*checkpoint);
    } else if (table != nullptr) {
      layers = intended_layers(*table, config_);
    }
    if (config_.is_understood()) {
      check_encodings(layers);
    }
    check_expert_counts(checkpoint);
    if (checkpoint != nullptr) {
      check_names(layers, table);
      check_modules(layers);
      check_global_scales(*checkpoint, layers);
      check_input_scales(*checkpoint, layers);
      check_router_biases(*checkpoint);
      check_prediction_layer(*checkpoint, table);
    }
    return std::move(findings_);
  }

 private:
  template <typename... Parts>
  void add(std::string_view kind, std::string_view engines, const Parts&... message) {
    auto found = std::ranges::find_if(findings_, [&](const Finding& finding) {
      return finding.kind == kind && finding.engines == engines;
    });
    if (found == findings_.end()) {
      found =
          findings_.insert(found, {std::string(kind), std::string(engines), 0, str(message...)});
    }
    found->count += 1;
  }

  /// Why an engine would build the layer in another encoding than the stored one: a kind and a
  /// message, or two empty strings.
  std::pair<std::string, std::string> mismatch(const std::string& name, Packing stored,
                                               ServingEngine engine) const {
    const std::string subject = str(name, " is ", described(stored));
    const bool predicts = trunk_ > 0 && in_prediction_layer(name, trunk_);
    std::string asked = name;
    if (predicts && engine == ServingEngine::sglang) {
      if (config_.format() == Packing::modelopt) {
        return stored == Packing::plain
                   ? std::pair<std::string, std::string>()
                   : std::pair<std::string, std::string>(
                         "quantized_prediction_layer",
                         str(subject,
                             ", but SGLang builds the prediction layer unquantized, so speculation "
                             "fails or drafts badly"));
      }
      asked = "model.decoder" + name.substr(name.find('.', std::string("model.layers.").size()));
    }
    if (engine == ServingEngine::sglang && is_nvfp4(stored) && name.ends_with(".kv_b_proj")) {
      return {"never_quantized",
              str(subject, ", which SGLang cannot split into its absorbed products")};
    }
    const Expectation expected = config_.expected(asked, engine);
    if (expected.packing == stored) {
      return {};
    }
    if (stored == Packing::plain) {
      return {"ignore_list_misses", str(subject, ", but the ignore list does not cover the module ",
                                        engine_module(asked, engine), ", which is built as ",
                                        described(expected.packing), ": loading fails")};
    }
    const char* effect =
        stored == Packing::fp8 ? "loading fails, or drops its scales" : "loading fails";
    if (!expected.ignored_by.empty()) {
      return {
          stored == Packing::fp8 ? "undeclared_encoding" : "ignore_list_covers",
          str(subject, ", but the ignore pattern '", expected.ignored_by, "' covers it: ", effect)};
    }
    return {is_never_quantized(name, engine) ? "never_quantized" : "undeclared_encoding",
            str(subject, ", but is built as ", described(expected.packing), ": ", effect)};
  }

  void check_encodings(const Layers& layers) {
    std::set<std::pair<std::string, Packing>> seen;
    for (const auto& [name, stored] : layers) {
      // One expert of each encoding stands for its layer's.
      const bool routed = name.find(".experts.") != std::string::npos;
      if (routed &&
          !seen.emplace(engine_module(name, ServingEngine::vllm) + name.substr(name.rfind('.')),
                        stored)
               .second) {
        continue;
      }
      const auto [sglang_kind, sglang_message] = mismatch(name, stored, ServingEngine::sglang);
      const auto [vllm_kind, vllm_message] = mismatch(name, stored, ServingEngine::vllm);
      if (!sglang_kind.empty()) {
        add(sglang_kind, sglang_kind == vllm_kind ? kBoth : engine_name(ServingEngine::sglang),
            sglang_message);
      }
      if (!vllm_kind.empty() && vllm_kind != sglang_kind) {
        add(vllm_kind, engine_name(ServingEngine::vllm), vllm_message);
      }
    }
  }

  void check_names(const Layers& layers, const TensorTable* table) {
    if (table == nullptr) {
      return;
    }
    for (const BlockSpec& block : table->blocks) {
      for (const TensorSpec& spec : block.tensors) {
        const auto layer = layers.find(block.full_name(spec, spec.count - 1));
        if (!spec.stored_in.empty() && layer != layers.end() && is_nvfp4(layer->second)) {
          add("own_names", kBoth, "other loaders expect ", block.prefix, spec.stored_in,
              ", which has no NVFP4 ", "form: only nybble reads ", layer->first);
        }
      }
    }
  }

  void check_modules(const Layers& layers) {
    std::map<std::string, Layers::const_iterator> firsts;
    std::set<std::string> reported;
    for (auto layer = layers.begin(); layer != layers.end(); ++layer) {
      const std::string module = engine_module(layer->first, ServingEngine::sglang);
      const auto first = firsts.try_emplace(module, layer).first->second;
      if (first->second != layer->second && reported.insert(module).second) {
        add("mixed_module", kBoth, first->first, " is ", described(first->second), " and ",
            layer->first, " is ", described(layer->second),
            ", but they load into one module: loading fails");
      }
    }
  }

  void check_global_scales(const Checkpoint& checkpoint, const Layers& layers) {
    std::map<std::string, std::pair<std::string, float>> firsts;
    for (const auto& [name, packing] : layers) {
      const StoredTensor* tensor = checkpoint.find(
          name + (packing == Packing::modelopt ? ".weight_scale_2" : ".weight_global_scale"));
      if (!is_nvfp4(packing) || tensor == nullptr || tensor->size() != 1 ||
          !tensor->float_encoding()) {
        continue;
      }
      const float scale = tensor->floats().front();
      const auto& [first, shared] =
          firsts.try_emplace(fused_name(name), tensor->name, scale).first->second;
      if (std::abs(scale - shared) > kScaleTolerance * std::abs(shared)) {
        add("global_scales_differ", kBoth, first, " is ", shared, " and ", tensor->name, " is ",
            scale,
            ", but the layers are fused and one scale is used for both: the weights load wrongly");
      }
    }
  }

  void check_input_scales(const Checkpoint& checkpoint, const Layers& layers) {
    for (const auto& [name, packing] : layers) {
      if (!is_nvfp4(packing) || !config_.quantizes_inputs(name)) {
        continue;
      }
      try {
        if (!checkpoint.input_scale(name)) {
          add("input_scale", kBoth, name,
              packing == Packing::modelopt ? ".input_scale" : ".input_global_scale",
              " is missing: with 4-bit activations, tokens that reach the layer may give NaN");
        }
      } catch (const Error& error) {
        add("input_scale", kBoth, error.what());
      }
    }
  }

  void check_router_biases(const Checkpoint& checkpoint) {
    for (const auto& [name, tensor] : checkpoint.tensors()) {
      if (name.ends_with("e_score_correction_bias") && tensor.dtype != "F32") {
        add("router_bias", kBoth, name, " is ", tensor.dtype, ", not F32: biases near 7 that are ",
            "rounded to 16 bits give most tokens other experts; copy it from the original model");
      }
    }
  }

  void check_expert_counts(const Checkpoint* checkpoint) {
    std::string first;
    int64_t experts = 0;
    for (const char* key : {"n_routed_experts", "num_experts", "num_local_experts"}) {
      const int64_t count = model_.integer(key, 0, 0);
      if (count > 0 && experts == 0) {
        first = key;
        experts = count;
      } else if (count > 0 && count != experts) {
        add("expert_count", kBoth, "config.json has ", first, " ", experts, " and ", key, " ",
            count, ": loaders differ in which they read");
      }
    }
    if (checkpoint == nullptr || experts == 0) {
      return;
    }
    std::map<std::string, std::set<std::string>> stored;
    for (const auto& [name, tensor] : checkpoint->tensors()) {
      const bool router =
          name.ends_with("mlp.gate.weight") || name.ends_with("e_score_correction_bias");
      if (router && !tensor.shape.empty() && tensor.shape[0] != experts) {
        add("expert_count", kBoth, name, " is ", tensor.description(), ", but ", first, " is ",
            experts, ": loading fails");
      }
      const std::string module = engine_module(name, ServingEngine::vllm);
      if (module.ends_with(".experts") && module_of_weight(tensor)) {
        stored[module].insert(name.substr(0, name.find('.', module.size() + 1)));
      }
    }
    for (const auto& [module, names] : stored) {
      if (std::ssize(names) != experts) {
        add("expert_count", kBoth, module, " holds ", names.size(), " experts, but ", first, " is ",
            experts, ": loading fails, or leaves experts unset");
      }
    }
  }

  void check_prediction_layer(const Checkpoint& checkpoint, const TensorTable* table) {
    const auto has_one = [&](const Checkpoint& tensors) {
      return std::ranges::any_of(tensors.tensors(), [&](const auto& entry) {
        return in_prediction_layer(entry.first, trunk_) || entry.first.starts_with("mtp.");
      });
    };
    if (model_.integer("num_nextn_predict_layers", 0, 0) == 0 || has_one(checkpoint)) {
      return;
    }
    const bool unlisted = table != nullptr && has_one(open_source(checkpoint.folder(), *table));
    add("missing_prediction_layer", kBoth, "config.json promises a prediction layer, model.layers.",
        trunk_,
        unlisted ? ", which is in a file that the index does not list" : ", and no file holds it",
        ": the model loads, but speculation with it does not");
  }

  Settings model_;
  QuantizationConfig config_;
  int64_t trunk_;  ///< the layers before the prediction layers
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> check_for_engines(const fs::path& folder, const Checkpoint* checkpoint,
                                       const TensorTable* table) {
  try {
    return Checker(folder).run(checkpoint, table);
  } catch (const Error& error) {
    return {{"config", kBoth, 1, error.what()}};
  }
}

Json describe_findings(const std::vector<Finding>& findings) {
  Json list = Json::array();
  for (const Finding& finding : findings) {
    list.push_back({{"kind", finding.kind},
                    {"engines", finding.engines},
                    {"count", finding.count},
                    {"message", finding.message}});
  }
  return list;
}

}  // namespace nybble
