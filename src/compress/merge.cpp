#include "compress/merge.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "compress/engine_rules.h"
#include "compress/merge_matrix.h"
#include "compress/merge_report.h"
#include "compress/rewrite.h"
#include "compress/tensor_names.h"
#include "core/error.h"
#include "format/codecs.h"
#include "format/fp8.h"
#include "models/family.h"
#include "models/inventory.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

/// A matrix that may be written anew.
struct Layer {
  LoraEntry entry;                ///< of rank zero if the adapter leaves it alone
  std::optional<size_t> adapted;  ///< its place among the adapter's entries
  StoredMatrix stored;
};

ByteSink sink_of(ShardWriter& writer) {
  return [&writer](const void* data, int64_t bytes) { writer.append(data, bytes); };
}

/// An adapter on just the first experts was trained on a pruned copy, whose experts were
/// renumbered.
void refuse_pruned_copy(const std::vector<LoraEntry>& entries, int64_t experts,
                        const fs::path& adapter) {
  std::map<std::string, std::set<std::string>> by_projection;
  for (const LoraEntry& entry : entries) {
    by_projection[for_any_expert(entry.module)].insert(entry.module);
  }
  for (const auto& [pattern, modules] : by_projection) {
    const int64_t count = std::ssize(modules);
    bool leading = count > 1 && count < experts;
    for (int64_t expert = 0; leading && expert < count; ++expert) {
      leading = modules.contains(std::string(pattern).replace(pattern.find('*'), 1, str(expert)));
    }
    require(!leading, "the adapter ", adapter.string(), " has ", pattern, " for the first ", count,
            " experts, and this model has ", experts,
            ": merge it into the pruned model that it was trained on");
  }
}

/// Plans an edit for each matrix that changes. The edits point into it.
class Merger {
 public:
  Merger(const Checkpoint& source, const fs::path& adapter, const MergeOptions& options)
      : source_(source),
        folder_(adapter),
        adapter_(adapter, &source),
        options_(options),
        threads_(options.threads) {}

  std::vector<Edit> plan(const ModelConfig& config) {
    std::vector<Edit> edits;
    refuse_pruned_copy(adapter_.entries(), config.mixture.experts, folder_);
    add_adapted_layers(config.tied_head);
    add_quantized_layers();
    for (const auto& [module, layer] : layers_) {
      if (layer.stored.encoding == Encoding::nvfp4) {
        fused_[fused_name(module)].layers.push_back(&layer);
      }
    }
    for (const auto& [module, layer] : layers_) {
      if (std::optional<Edit> edit = edit_of(layer)) {
        edits.push_back(std::move(*edit));
      }
    }
    return edits;
  }

  bool unties_head() const { return unties_head_; }

  /// From the figures of `report_of`.
  std::vector<MergedMatrix> results(const std::vector<Figures>& steps) const {
    std::vector<MergedMatrix> results;
    for (const Figures& figures : steps) {
      for (std::span<const double> rest = figures; !rest.empty(); rest = rest.subspan(5)) {
        const Layer& layer = layers_.at(adapter_.entries().at(static_cast<size_t>(rest[0])).module);
        results.push_back(
            {layer.entry.module, format_of(layer), {rest[1], rest[2], rest[3], rest[4]}});
      }
    }
    return results;
  }

 private:
  /// NVFP4 layers that engines fuse. If one needs a larger global scale, all get it.
  struct FusedLayers {
    std::vector<const Layer*> layers;
    std::optional<int> doublings;
  };

  void add_adapted_layers(bool tied_head) {
    for (size_t index = 0; index < adapter_.entries().size(); ++index) {
      const LoraEntry& entry = adapter_.entries()[index];
      const bool tied = tied_head && entry.module == kHeadName;
      unties_head_ = unties_head_ || tied;
      try {
        require(entry.module != kEmbeddingName, "the embedding is not a linear layer");
        const StoredMatrix stored =
            source_.locate_matrix(tied ? kEmbeddingName : entry.module, entry.shape);
        layers_[entry.module] = {entry, index, stored};
      } catch (const Error& error) {
        fail("the adapter ", folder_.string(), " does not fit this model: its ", entry.module,
             " is ", entry.shape, ", and ", error.what());
      }
    }
  }

  /// By their types, so that those of a prediction layer are found too.
  void add_quantized_layers() {
    for (const auto& [name, tensor] : source_.tensors()) {
      const bool packed = tensor.dtype == "U8";
      if ((packed || tensor.dtype == "F8_E4M3") && tensor.shape.size() == 2 &&
          (name.ends_with(".weight") || name.ends_with(".weight_packed"))) {
        const LoraEntry entry{owner_of(name),
                              {tensor.shape[0], tensor.shape[1] * (packed ? 2 : 1)}};
        layers_.try_emplace(entry.module,
                            Layer{entry, {}, source_.locate_matrix(entry.module, entry.shape)});
      }
    }
  }

  std::optional<Edit> edit_of(const Layer& layer) {
    const auto writer = [this, &layer](Survival (Merger::*write)(const Layer&, const ByteSink&)) {
      return [this, &layer, write](ShardWriter& out) {
        return report_of(layer, (this->*write)(layer, sink_of(out)));
      };
    };
    if (unties_head_ && layer.entry.module == kHeadName) {
      Edit edit{.write = writer(&Merger::write_floats), .outputs = {float_header(layer)}};
      if (const StoredTensor* copy = source_.find(edit.outputs.front().name)) {
        edit.tensors = {copy};
      }
      return edit;
    }
    Edit edit{.tensors = layer.stored.tensors(), .write = writer(&Merger::write_floats)};
    if (layer.stored.packing == Packing::plain) {
      return edit;
    }
    if (options_.dequantize) {
      edit.outputs = {float_header(layer)};
      if (const StoredTensor* scale = source_.input_scale_tensor(layer.entry.module)) {
        edit.tensors.push_back(scale);
      }
      return edit;
    }
    const bool fp8 = layer.stored.packing == Packing::fp8;
    edit.write = writer(fp8 ? &Merger::write_fp8 : &Merger::write_nvfp4);
    const auto is_adapted = [](const Layer* other) { return other->adapted.has_value(); };
    const bool changes =
        fp8 ? is_adapted(&layer)
            : std::ranges::any_of(fused_.at(fused_name(layer.entry.module)).layers, is_adapted);
    return changes ? std::optional(edit) : std::nullopt;
  }

  static Figures report_of(const Layer& layer, const Survival& sums) {
    if (!layer.adapted) {
      return {};
    }
    return {static_cast<double>(*layer.adapted), sums.update, sums.change, sums.overlap,
            sums.weights};
  }

  static Encoding float_encoding(const Layer& layer) {
    return layer.stored.packing == Packing::plain ? layer.stored.encoding : Encoding::bf16;
  }

  static TensorHeader float_header(const Layer& layer) {
    return {layer.entry.module + ".weight",
            layer.stored.packing == Packing::plain ? layer.stored.weight->dtype : "BF16",
            {layer.entry.shape.rows, layer.entry.shape.cols}};
  }

  bool stays_quantized(const Layer& layer) const {
    return layer.stored.packing != Packing::plain && !options_.dequantize;
  }

  std::string format_of(const Layer& layer) const {
    if (stays_quantized(layer)) {
      return layer.stored.packing == Packing::fp8 ? "fp8" : "nvfp4";
    }
    return std::string(encoding_name(float_encoding(layer)));
  }

  MatrixMerger merger_of(const Layer& layer) {
    LoraValues factors = layer.adapted ? adapter_.read(*layer.adapted) : LoraValues();
    const MergeRounding usual =
        stays_quantized(layer) ? MergeRounding::preserving : MergeRounding::nearest;
    return {layer.entry, std::move(factors), options_.rounding.value_or(usual), threads_};
  }

  HostMatrix base_of(const Layer& layer) {
    return source_.matrix(owner_of(layer.stored.weight->name), layer.entry.shape, &threads_);
  }

  Survival write_floats(const Layer& layer, const ByteSink& sink) {
    return merger_of(layer).write_floats(base_of(layer), float_encoding(layer), sink);
  }

  Survival write_nvfp4(const Layer& layer, const ByteSink& sink) {
    const int doublings = doublings_of(fused_.at(fused_name(layer.entry.module)));
    const HostMatrix base = base_of(layer);
    Survival sums;
    if (layer.adapted || doublings > 0) {
      sums = merger_of(layer).write_nvfp4(base, std::ldexp(base.global_scale, doublings), sink);
    } else {
      sink(base.data, base.data_bytes());
      sink(base.block_scales, base.scale_bytes());
    }
    // compressed-tensors stores the reciprocal.
    const bool inverse = layer.stored.packing == Packing::compressed_tensors;
    const float stored = layer.stored.global_scale->floats().front();
    write_floats_as(*layer.stored.global_scale,
                    {std::ldexp(stored, inverse ? -doublings : doublings)}, sink);
    return sums;
  }

  int doublings_of(FusedLayers& fused) {
    if (!fused.doublings) {
      int most = 0;
      for (const Layer* layer : fused.layers) {
        most = std::max(most, merger_of(*layer).doublings_needed(base_of(*layer)));
      }
      fused.doublings = most;
    }
    return *fused.doublings;
  }

  Survival write_fp8(const Layer& layer, const ByteSink& sink) {
    const StoredTensor& scales = *layer.stored.block_scales;
    Fp8Matrix base{.shape = layer.entry.shape,
                   .codes = reinterpret_cast<const uint8_t*>(layer.stored.weight->data),
                   .block = layer.stored.fp8_block,
                   .scales = read_fp8_scales(scales)};
    const Survival sums = merger_of(layer).write_fp8(base, sink);
    if (scales.float_encoding()) {
      write_floats_as(scales, base.scales, sink);
    } else {
      sink(e8m0_codes(base.scales).data(), scales.bytes());
    }
    return sums;
  }

  const Checkpoint& source_;
  fs::path folder_;
  AdapterFile adapter_;
  const MergeOptions& options_;
  ThreadPool threads_;
  std::map<std::string, Layer> layers_;
  std::map<std::string, FusedLayers> fused_;
  bool unties_head_ = false;
};

Checkpoint sound_source(const fs::path& folder, const TensorTable& table) {
  Checkpoint source = open_source(folder, table);
  check_inventory(source, table);
  return source;
}

}  // namespace

std::string merge_adapter(const fs::path& source, const fs::path& adapter, const fs::path& out,
                          const MergeOptions& options) {
  const ModelConfig config = read_model_config(source);
  const Checkpoint checkpoint = sound_source(source, tensor_table(config));
  Merger merger(checkpoint, adapter, options);
  const std::vector<WriteStep> steps = rewrite_steps(checkpoint, merger.plan(config));

  const int rounding = options.rounding ? static_cast<int>(*options.rounding) : -1;
  DerivedCheckpoint merged(
      checkpoint, out,
      {.job = str("merge rounding=", rounding, " dequantize=", options.dequantize),
       .inputs = {adapter},
       .shards = options.shards,
       .on_progress = options.on_progress});
  if (merger.unties_head()) {
    merged.config()["tie_word_embeddings"] = false;
  }
  if (options.dequantize) {
    merged.config().erase("quantization_config");
    merged.omit("hf_quant_config.json");
  }
  Json report = merge_report(merger.results(merged.write(steps)));
  report["untied_head"] = merger.unties_head();
  report.update(merged.commit());
  return json_text(report);
}

std::string replace_routers(const fs::path& source, const fs::path& routers, const fs::path& out,
                            const OnProgress& on_progress) {
  const Checkpoint checkpoint = sound_source(source, tensor_table(read_model_config(source)));
  const SafetensorsFile trained(routers);
  std::vector<Edit> edits;
  for (const auto& [name, tensor] : trained.tensors()) {
    const StoredTensor* old = checkpoint.find(name);
    require(old != nullptr && old->shape == tensor.shape && old->float_encoding(), routers.string(),
            " does not fit ", source.string(), ", which has no unquantized ", name,
            " of its shape");
    edits.push_back({{old}, [old, values = &tensor](ShardWriter& writer) {
                       write_floats_as(*old, values->floats(), sink_of(writer));
                       return Figures();
                     }});
  }
  DerivedCheckpoint result(
      checkpoint, out, {.job = "replace routers", .inputs = {routers}, .on_progress = on_progress});
  result.write(rewrite_steps(checkpoint, edits));
  return json_text(result.commit());
}

}  // namespace nybble
