#include "compress/quantize.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "compress/inspect.h"
#include "compress/model_files.h"
#include "compress/recipe.h"
#include "compress/rounding.h"
#include "core/error.h"
#include "format/json.h"
#include "models/config.h"
#include "models/family.h"

namespace nybble {
namespace {

/// With no data to measure activations on, allow magnitudes up to 6 * 448.
constexpr float kInputScale = 1;

constexpr int64_t kCopyBytes = int64_t{64} << 20;

/// Output tensors that are made together, and that share a shard.
struct Step {
  std::vector<TensorHeader> outputs;
  std::vector<const StoredTensor*> inputs;
  std::function<void(ShardWriter&)> write;
};

struct Part {
  int64_t matrices = 0;
  int64_t parameters = 0;
  RoundingError error;
};

std::string owner_of(const std::string& tensor) {
  return tensor.substr(0, tensor.rfind('.'));
}

void declare_nvfp4(const std::string& module, Shape shape, std::vector<TensorHeader>& headers) {
  headers.push_back({module + ".weight", "U8", {shape.rows, shape.cols / 2}});
  headers.push_back({module + ".weight_scale", "F8_E4M3", {shape.rows, shape.cols / kNvfp4Block}});
  headers.push_back({module + ".weight_scale_2", "F32", {}});
  headers.push_back({module + ".input_scale", "F32", {}});
}

/// Appends the tensors of `declare_nvfp4`.
void append_nvfp4(const HostMatrix& matrix, float input_scale, ShardWriter& writer) {
  writer.append(matrix.data, matrix.data_bytes());
  writer.append(matrix.block_scales, matrix.scale_bytes());
  writer.append(&matrix.global_scale, sizeof(float));
  writer.append(&input_scale, sizeof(float));
}

void append_copy(const StoredTensor& tensor, ShardWriter& writer) {
  for (int64_t done = 0; done < tensor.bytes(); done += kCopyBytes) {
    const int64_t piece = std::min(kCopyBytes, tensor.bytes() - done);
    writer.append(tensor.data + done, piece);
    tensor.file->release(tensor.data + done, piece);
  }
}

/// Plans a step for every tensor of the source, and then runs them.
class Quantizer {
 public:
  Quantizer(const Checkpoint& source, const std::vector<FusedSet>& sets,
            const QuantizeOptions& options)
      : source_(source), scales_(options.scales), threads_(options.threads) {
    for (const FusedSet& set : sets) {
      plan_rounding(set);
    }
    for (const auto& [name, tensor] : source.tensors()) {
      if (tensor.dtype == "U8" && tensor.shape.size() == 2 &&
          (name.ends_with(".weight") || name.ends_with(".weight_packed"))) {
        plan_carrying(owner_of(name), {tensor.shape[0], 2 * tensor.shape[1]});
      }
    }
    for (const auto& [name, tensor] : source.tensors()) {
      if (!planned_.contains(&tensor)) {
        plan_copy(tensor);
      }
    }
  }

  std::vector<std::string> exclusions() const { return exclusion_patterns(plain_, quantized_); }

  /// Writes the weights, and returns the report's figures.
  Json run(const std::filesystem::path& folder, const QuantizeOptions& options) {
    std::vector<std::vector<TensorHeader>> outputs;
    outputs.reserve(steps_.size());
    for (const Step& step : steps_) {
      outputs.push_back(step.outputs);
    }
    int64_t total = 0;
    for (const StoredTensor* tensor : planned_) {
      total += tensor->bytes();
    }
    ShardWriter writer(folder, outputs, options.shards);
    int64_t done = 0;
    for (const Step& step : steps_) {
      step.write(writer);
      for (const StoredTensor* tensor : step.inputs) {
        tensor->release();
        done += tensor->bytes();
      }
      if (options.on_progress) {
        options.on_progress(done, total);
      }
    }
    writer.commit();

    Json report = {{"source_bytes", total},
                   {"output_bytes", writer.total_bytes()},
                   {"files", writer.shard_count()}};
    report.update(rounding_report());
    return report;
  }

 private:
  void add(Step step) {
    std::erase(step.inputs, nullptr);
    planned_.insert(step.inputs.begin(), step.inputs.end());
    steps_.push_back(std::move(step));
  }

  /// The source's activation scale for `module`, in either format, or null.
  const StoredTensor* input_scale_tensor(const std::string& module) const {
    const StoredTensor* tensor = source_.find(module + ".input_scale");
    return tensor != nullptr ? tensor : source_.find(module + ".input_global_scale");
  }

  float input_scale(const std::string& module) const {
    const StoredTensor* tensor = input_scale_tensor(module);
    if (tensor == nullptr) {
      return kInputScale;
    }
    require(tensor->size() == 1, tensor->name, " is ", tensor->description(), ", not one float");
    const float value = tensor->floats().front();
    const float scale = tensor->name.ends_with(".input_scale") ? value : 1 / value;
    require(std::isfinite(scale) && scale > 0, tensor->name, " holds ", value,
            ", which is not a valid scale");
    return scale;
  }

  void plan_rounding(const FusedSet& set) {
    Step step = {.write = [this, set](ShardWriter& writer) { round(set, writer); }};
    for (const UsedTensor* layer : set) {
      declare_nvfp4(layer->name, layer->spec->shape, step.outputs);
      step.inputs.push_back(layer->stored.weight);
      step.inputs.push_back(input_scale_tensor(layer->name));
      quantized_.insert(layer->name);
    }
    add(std::move(step));
  }

  /// A layer that is NVFP4 already keeps its codes and scales, under ModelOpt's names.
  void plan_carrying(const std::string& module, Shape shape) {
    Step step = {.inputs = source_.locate_matrix(module, shape).tensors(),
                 .write = [this, module, shape](ShardWriter& writer) {
                   append_nvfp4(source_.matrix(module, shape), input_scale(module), writer);
                 }};
    declare_nvfp4(module, shape, step.outputs);
    step.inputs.push_back(input_scale_tensor(module));
    quantized_.insert(module);
    add(std::move(step));
  }

  void plan_copy(const StoredTensor& tensor) {
    if (tensor.shape.size() == 2 && tensor.name.ends_with(".weight")) {
      plain_.insert(owner_of(tensor.name));
    }
    add({.outputs = {{tensor.name, tensor.dtype, tensor.shape}},
         .inputs = {&tensor},
         .write = [&tensor](ShardWriter& writer) { append_copy(tensor, writer); }});
  }

  void round(const FusedSet& set, ShardWriter& writer) {
    float largest = 0;
    for (const UsedTensor* layer : set) {
      const float own = largest_magnitude(layer->stored.weight->as_matrix(), threads_);
      require(std::isfinite(own), layer->stored.weight->file->path().string(), ": ",
              layer->stored.weight->name, " holds a NaN or an infinity");
      largest = std::max(largest, own);
    }
    const float global_scale = global_scale_for(largest, scales_);
    for (const UsedTensor* layer : set) {
      const RoundedMatrix rounded =
          round_to_nvfp4(layer->stored.weight->as_matrix(), global_scale, scales_, threads_);
      append_nvfp4({.encoding = Encoding::nvfp4,
                    .shape = layer->spec->shape,
                    .data = reinterpret_cast<const std::byte*>(rounded.codes.data()),
                    .block_scales = rounded.block_scales.data(),
                    .global_scale = global_scale},
                   input_scale(layer->name), writer);
      Part& part = parts_[layer->spec->role];
      part.matrices += 1;
      part.parameters += layer->spec->shape.size();
      part.error += rounded.error;
      worst_ = std::max(worst_, {rounded.error.relative(), layer->name});
    }
  }

  Json rounding_report() const {
    Part all;
    Json parts = Json::array();
    for (const auto& [role, part] : parts_) {
      parts.push_back({{"role", role_name(role)},
                       {"matrices", part.matrices},
                       {"parameters", part.parameters},
                       {"relative_error", part.error.relative()}});
      all.matrices += part.matrices;
      all.parameters += part.parameters;
      all.error += part.error;
    }
    return {{"matrices", all.matrices},
            {"parameters", all.parameters},
            {"relative_error", all.error.relative()},
            {"worst", {{"module", worst_.second}, {"relative_error", worst_.first}}},
            {"parts", parts}};
  }

  const Checkpoint& source_;
  Scales scales_;
  ThreadPool threads_;
  std::vector<Step> steps_;
  std::unordered_set<const StoredTensor*> planned_;
  std::set<std::string> quantized_;
  std::set<std::string> plain_;
  std::map<Role, Part> parts_;
  std::pair<double, std::string> worst_;
};

}  // namespace

std::string quantize_checkpoint(const std::filesystem::path& source,
                                const std::filesystem::path& out, const QuantizeOptions& options) {
  const ModelConfig config = read_model_config(source);
  const TensorTable table = tensor_table(config);
  const Checkpoint checkpoint(source);
  const Inventory inventory = take_inventory(checkpoint, table);
  inventory.require_sound();
  const std::vector<FusedSet> sets = choose_layers(inventory, options.also);
  require(!sets.empty(), "there is nothing to quantize: the chosen layers of ", source.string(),
          " are NVFP4 already");
  std::error_code absent;
  require(!std::filesystem::equivalent(source, out, absent), out.string(),
          " is the source: choose a new or empty folder");

  Quantizer quantizer(checkpoint, sets, options);
  std::vector<std::string> exclusions = quantizer.exclusions();
  if (config.tied_head && std::ranges::count(exclusions, "lm_head") == 0) {
    exclusions.insert(exclusions.begin(), "lm_head");
  }
  const OtherFiles others = list_other_files(checkpoint, table);

  OutputFolder folder(out);
  copy_files(source, others.companions, folder.path());
  write_modelopt_configs(source, exclusions, folder.path());
  Json report = quantizer.run(folder.path(), options);
  folder.commit();

  report["input_scale"] = kInputScale;
  report["copied_files"] = others.companions;
  report["skipped_files"] = others.unrelated;
  return json_text(report);
}

}  // namespace nybble
