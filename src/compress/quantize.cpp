#include "compress/quantize.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <unordered_set>

#include "compress/calibrator.h"
#include "compress/engine_checks.h"
#include "compress/input_estimate.h"
#include "compress/inspect.h"
#include "compress/nvfp4_export.h"
#include "compress/tensor_names.h"
#include "core/error.h"
#include "format/codecs.h"
#include "models/family.h"

namespace nybble {
namespace {

/// What a scale of one covers, for weights and for activations.

/// The figures of a fused set's step: these, for each of its layers.
enum Figure : uint8_t { kError, kSignal, kInputScaleOrigin, kFiguresPerLayer };

enum class Origin : uint8_t { source, data, estimate };

struct InputScale {
  ExportedScale scale;
  Origin origin = Origin::estimate;
};

bool is_nvfp4(const UsedTensor* layer) {
  return layer->stored.encoding == Encoding::nvfp4;
}

/// Each block's sets.
std::vector<std::vector<FusedSet>> group_by_block(const std::vector<FusedSet>& sets,
                                                  const TensorTable& table) {
  std::unordered_map<const TensorSpec*, size_t> blocks;
  for (size_t block = 0; block < table.blocks.size(); ++block) {
    for (const TensorSpec& spec : table.blocks[block].tensors) {
      blocks[&spec] = block;
    }
  }
  std::vector<std::vector<FusedSet>> grouped(table.blocks.size());
  for (const FusedSet& set : sets) {
    grouped[blocks.at(set.front()->spec)].push_back(set);
  }
  return grouped;
}

/// Plans a step for every tensor of the source. The fused sets' steps come first, in their order.
class Quantizer {
 public:
  Quantizer(const Checkpoint& source, const std::vector<std::vector<FusedSet>>& blocks,
            const Nvfp4Export& layout, const QuantizeOptions& options)
      : source_(source), layout_(layout), options_(options), threads_(options.threads) {
    for (size_t block = 0; block < blocks.size(); ++block) {
      for (const FusedSet& set : blocks[block]) {
        plan_set(block, set);
      }
    }
    for (const auto& [name, tensor] : source.tensors()) {
      const std::optional<std::string> module = module_of_weight(tensor);
      if (module && !planned_.contains(&tensor) && tensor.dtype == "U8") {
        plan_carrying(*module, {tensor.shape[0], 2 * tensor.shape[1]});
      } else if (module && !planned_.contains(&tensor) && tensor.dtype == "F8_E4M3") {
        plan_widening(*module, {tensor.shape[0], tensor.shape[1]});
      }
    }
    for (const auto& [name, tensor] : source.tensors()) {
      if (!planned_.contains(&tensor)) {
        add(copy_step(tensor));
      }
    }
  }

  const std::vector<WriteStep>& steps() const { return steps_; }
  int64_t widened_matrices() const { return widened_; }

 private:
  void add(WriteStep step) {
    planned_.insert(step.inputs.begin(), step.inputs.end());
    steps_.push_back(std::move(step));
  }

  void add_inputs(const std::string& module, Shape shape, WriteStep& step) const {
    for (const StoredTensor* tensor : source_.locate_matrix(module, shape).tensors()) {
      step.inputs.push_back(tensor);
    }
    if (const StoredTensor* input_scale = source_.input_scale_tensor(module)) {
      step.inputs.push_back(input_scale);
    }
  }

  void plan_set(size_t block, const FusedSet& set) {
    WriteStep step = {.write = [this, block, &set](ShardWriter& writer) {
      if (options_.calibrator != nullptr && std::exchange(entered_, block) != block) {
        options_.calibrator->enter(block);
      }
      return write_set(set, writer);
    }};
    for (const UsedTensor* layer : set) {
      layout_.declare(layer->name, layer->spec->shape, step.outputs);
      add_inputs(layer->name, layer->spec->shape, step);
    }
    add(std::move(step));
  }

  /// An NVFP4 layer that the model does not read, such as a prediction layer's.
  void plan_carrying(const std::string& module, Shape shape) {
    WriteStep step = {.write = [this, module, shape](ShardWriter& writer) {
      carry(module, shape, input_scale(module, std::nullopt).scale, writer);
      return Figures();
    }};
    layout_.declare(module, shape, step.outputs);
    add_inputs(module, shape, step);
    add(std::move(step));
  }

  /// Engines build whatever an NVFP4 config ignores as 16-bit, and would load FP8 bytes there
  /// without their scales.
  void plan_widening(const std::string& module, Shape shape) {
    WriteStep step = {.outputs = {{module + ".weight", "BF16", {shape.rows, shape.cols}}},
                      .write = [this, module, shape](ShardWriter& writer) {
                        const HostMatrix matrix = source_.matrix(module, shape, &threads_);
                        writer.append(matrix.data, matrix.data_bytes());
                        return Figures();
                      }};
    add_inputs(module, shape, step);
    add(std::move(step));
    ++widened_;
  }

  InputScale input_scale(const std::string& module, std::optional<float> measured) {
    if (!layout_.input_scales) {
      return {};
    }
    if (measured && std::isnormal(*measured / kNvfp4Range)) {
      return {{*measured / kNvfp4Range}, Origin::data};
    }
    if (const std::optional<float> stored = source_.input_scale(module)) {
      return {{*stored, source_.input_scale_tensor(module)}, Origin::source};
    }
    return {{estimate_largest_input(source_, module, threads_) / kNvfp4Range}, Origin::estimate};
  }

  void carry(const std::string& module, Shape shape, ExportedScale input,
             ShardWriter& writer) const {
    const HostMatrix matrix = source_.matrix(module, shape);
    layout_.append(matrix, {matrix.global_scale, source_.locate_matrix(module, shape).global_scale},
                   input, writer);
  }

  /// Rounds the layers of a set that are not NVFP4 yet.
  RoundedSet round(const FusedSet& set) {
    std::vector<HostMatrix> weights;
    float largest = 0;
    float existing_scale = 0;
    for (const UsedTensor* layer : set) {
      const HostMatrix matrix = source_.matrix(layer->name, layer->spec->shape, &threads_);
      if (is_nvfp4(layer)) {
        existing_scale = matrix.global_scale;
        continue;
      }
      const float own = largest_magnitude(matrix, threads_);
      require(std::isfinite(own), layer->stored.weight->file->path().string(), ": ",
              layer->stored.weight->name, " holds a NaN or an infinity");
      largest = std::max(largest, own);
      weights.push_back(matrix);
    }
    if (options_.calibrator != nullptr && weights.size() == set.size()) {
      return options_.calibrator->round(set, weights, threads_);
    }
    // Beside a layer that is NVFP4 already, take its global scale unless that would clip.
    const bool shares = existing_scale > 0 && largest <= existing_scale * kNvfp4Range;
    RoundedSet rounded = {shares ? existing_scale : global_scale_for(largest, options_.scales)};
    if (options_.unit_expert_scales && set.front()->spec->role == Role::routed_expert) {
      require(largest <= kNvfp4Range, set.front()->name, " has a weight of ", largest,
              ", too large for a global scale of one");
      rounded.global_scale = 1;
    }
    for (const HostMatrix& matrix : weights) {
      rounded.matrices.push_back(
          round_to_nvfp4(matrix, rounded.global_scale, options_.scales, threads_));
    }
    return rounded;
  }

  Figures write_set(const FusedSet& set, ShardWriter& writer) {
    const RoundedSet rounded = std::ranges::all_of(set, is_nvfp4) ? RoundedSet() : round(set);
    const std::optional<float> measured =
        options_.calibrator != nullptr ? options_.calibrator->largest_input(set) : std::nullopt;
    Figures figures;
    size_t next = 0;
    for (const UsedTensor* layer : set) {
      const InputScale input = input_scale(layer->name, measured);
      RoundingError error;
      if (is_nvfp4(layer)) {
        carry(layer->name, layer->spec->shape, input.scale, writer);
      } else {
        const RoundedMatrix& matrix = rounded.matrices.at(next++);
        layout_.append({.encoding = Encoding::nvfp4,
                        .shape = layer->spec->shape,
                        .data = reinterpret_cast<const std::byte*>(matrix.codes.data()),
                        .block_scales = matrix.block_scales.data()},
                       {rounded.global_scale}, input.scale, writer);
        error = matrix.error;
      }
      figures.insert(figures.end(), {error.error, error.signal, static_cast<double>(input.origin)});
    }
    return figures;
  }

  const Checkpoint& source_;
  Nvfp4Export layout_;
  const QuantizeOptions& options_;
  ThreadPool threads_;
  std::vector<WriteStep> steps_;
  std::unordered_set<const StoredTensor*> planned_;
  std::optional<size_t> entered_;
  int64_t widened_ = 0;
};

struct Tally {
  int64_t matrices = 0;
  int64_t parameters = 0;
  RoundingError error;

  void add(const UsedTensor& layer, RoundingError own) {
    matrices += 1;
    parameters += layer.spec->shape.size();
    error += own;
  }

  Json described(Json label) const {
    label.update(
        {{"matrices", matrices}, {"parameters", parameters}, {"relative_error", error.relative()}});
    return label;
  }
};

/// Adds the errors of what was rounded, and where the input scales came from.
void describe_sets(const std::vector<FusedSet>& sets, const std::vector<Figures>& figures,
                   bool input_scales, Json& report) {
  Tally all;
  std::map<Role, Tally> parts;
  std::map<int64_t, Tally> layers;
  std::map<Origin, int64_t> origins;
  std::pair<double, std::string> worst;
  for (size_t step = 0; step < sets.size(); ++step) {
    const double* own = figures[step].data();
    for (const UsedTensor* layer : sets[step]) {
      const RoundingError error = {own[kError], own[kSignal]};
      origins[static_cast<Origin>(own[kInputScaleOrigin])] += input_scales ? 1 : 0;
      own += kFiguresPerLayer;
      if (is_nvfp4(layer)) {
        continue;
      }
      all.add(*layer, error);
      parts[layer->spec->role].add(*layer, error);
      if (const std::optional<int64_t> number = layer_number(layer->name)) {
        layers[*number].add(*layer, error);
      }
      worst = std::max(worst, {error.relative(), layer->name});
    }
  }
  report.update(all.described(Json::object()));
  report["worst"] = {{"module", worst.second}, {"relative_error", worst.first}};
  report["parts"] = Json::array();
  for (const auto& [role, tally] : parts) {
    report["parts"].push_back(tally.described({{"role", role_name(role)}}));
  }
  report["layers"] = Json::array();
  for (const auto& [number, tally] : layers) {
    report["layers"].push_back(tally.described({{"layer", number}}));
  }
  report["input_scales"] = {{"measured", origins[Origin::data]},
                            {"kept", origins[Origin::source]},
                            {"estimated", origins[Origin::estimate]}};
}

Nvfp4Export choose_layout(const Inventory& inventory, const QuantizeOptions& options) {
  const auto has = [&](Packing packing) {
    return std::ranges::any_of(
        inventory.used, [&](const UsedTensor& used) { return used.stored.packing == packing; });
  };
  const bool compressed =
      options.weight_only || (has(Packing::compressed_tensors) && !has(Packing::modelopt));
  const Packing format =
      options.format.value_or(compressed ? Packing::compressed_tensors : Packing::modelopt);
  require(format == Packing::modelopt || format == Packing::compressed_tensors,
          "the format must be ModelOpt's or compressed-tensors'");
  require(!options.weight_only || format == Packing::compressed_tensors,
          "a weight-only checkpoint needs the compressed-tensors format");
  if (options.unit_expert_scales) {
    require(options.calibrator == nullptr, "unit expert scales cannot be combined with data");
    for (const UsedTensor& used : inventory.used) {
      require(used.spec->role != Role::routed_expert || !is_nvfp4(&used), used.name,
              " is NVFP4 already, so its global scale cannot become one");
    }
  }
  return {.format = format, .input_scales = !options.weight_only};
}

/// Whether the output would differ from the source in any NVFP4 layer.
bool changes_anything(const Checkpoint& source, const std::vector<FusedSet>& sets,
                      const Nvfp4Export& layout) {
  return std::ranges::any_of(sets, [&](const FusedSet& set) {
    return std::ranges::any_of(set, [&](const UsedTensor* layer) {
      return layer->stored.packing != layout.format ||
             (source.input_scale_tensor(layer->name) != nullptr) != layout.input_scales;
    });
  });
}

std::string describe_job(const QuantizeOptions& options) {
  // The steps' outputs, which are compared as well, show the recipe and the format.
  std::string job = str("quantize ", static_cast<int>(options.scales), " ",
                        recipe_name(options.recipe), " ", options.unit_expert_scales);
  for (const std::string& pattern : options.also) {
    job += str(" +", pattern);
  }
  return options.calibrator != nullptr ? str(job, "\n", options.calibrator->identity()) : job;
}

int64_t output_bytes(const std::vector<WriteStep>& steps) {
  int64_t bytes = 0;
  for (const WriteStep& step : steps) {
    for (const TensorHeader& tensor : step.outputs) {
      bytes += tensor.bytes();
    }
  }
  return bytes;
}

}  // namespace

std::string quantize_checkpoint(const std::filesystem::path& source,
                                const std::filesystem::path& out, const QuantizeOptions& options) {
  const ModelConfig config = read_model_config(source);
  const TensorTable table = tensor_table(config);
  const Checkpoint checkpoint = open_source(source, table);
  const Inventory inventory = take_inventory(checkpoint, table);
  inventory.require_sound();
  const Recipe recipe = resolve_recipe(options.recipe, inventory);
  const std::vector<FusedSet> sets = choose_layers(inventory, recipe, options.also);
  const Nvfp4Export layout = choose_layout(inventory, options);
  require(!sets.empty(), "there is nothing to quantize: the recipe '", recipe_name(recipe),
          "' chooses no layer");
  require(options.calibrator != nullptr || changes_anything(checkpoint, sets, layout),
          "there is nothing to quantize: the chosen layers of ", source.string(),
          " are NVFP4 already");

  const std::vector<std::vector<FusedSet>> blocks = group_by_block(sets, table);
  Quantizer quantizer(checkpoint, blocks, layout, options);
  DerivedCheckpoint derived(
      checkpoint, out,
      {.job = describe_job(options), .shards = options.shards, .on_progress = options.on_progress});
  const QuantizePlan plan = {checkpoint,
                             config,
                             table,
                             blocks,
                             options.scales,
                             derived.scratch(),
                             options.shards.shard_bytes};
  if (options.calibrator != nullptr) {
    options.calibrator->start(plan);
    derived.require_space(output_bytes(quantizer.steps()) + options.calibrator->scratch_bytes());
  }
  const std::vector<Figures> figures = derived.write(quantizer.steps());
  layout.configure(config, quantizer.steps(), derived);

  Json report = {{"recipe", recipe_name(recipe)}, {"format", packing_name(layout.format)}};
  describe_sets(sets, figures, layout.input_scales, report);
  report["widened_matrices"] = quantizer.widened_matrices();
  if (options.calibrator != nullptr) {
    options.calibrator->describe(report);
  }
  report.update(derived.commit());
  const Checkpoint written(out);
  report["engine_problems"] = describe_findings(check_for_engines(out, &written, &table));
  return json_text(report);
}

}  // namespace nybble
