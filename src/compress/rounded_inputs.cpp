#include "compress/rounded_inputs.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "compress/engine_rules.h"
#include "nn/streamed_weights.h"

namespace nybble {
namespace {

struct InputRounding {
  std::string name;  ///< in the table
  float scale = 0;
  Tensor counts;
};

/// Absorbed attention never applies kv_b_proj to its nominal input, and uses it decoded.
bool takes_inputs(const TensorSpec& spec) {
  return !spec.is_vector() && spec.role != Role::embedding && !spec.name.ends_with("kv_b_proj");
}

/// The largest input scale among an entry's matrices, or zero if they are not NVFP4.
float largest_scale(const Checkpoint& checkpoint, const BlockSpec& block, const TensorSpec& spec) {
  const auto is_nvfp4 = [&](int64_t expert) {
    const std::string module = block.full_name(spec, expert);
    return checkpoint.locate_matrix(module, spec.shape).encoding == Encoding::nvfp4;
  };
  const bool quantized = is_nvfp4(0);
  float largest = 0;
  for (int64_t expert = 0; expert < spec.count; ++expert) {
    const std::string module = block.full_name(spec, expert);
    require(is_nvfp4(expert) == quantized, "only one of ", block.full_name(spec), " and ", module,
            " is NVFP4: with NVFP4 activations a layer's experts need one encoding");
    if (quantized) {
      const std::optional<float> scale = checkpoint.input_scale(module);
      if (!scale) {
        const bool packed = checkpoint.find(module + ".weight_packed") != nullptr;
        fail(checkpoint.folder().string(), ": the tensor ", module,
             packed ? ".input_global_scale" : ".input_scale",
             " is missing, and NVFP4 activations need it: quantize again, with --data");
      }
      largest = std::max(largest, *scale);
    }
  }
  return largest;
}

std::vector<InputRounding> plan_block(Backend& backend, const Checkpoint& checkpoint,
                                      const BlockSpec& block) {
  std::vector<InputRounding> roundings;
  std::map<std::string, float> fused_scales;
  for (const TensorSpec& spec : block.tensors) {
    if (const float scale = takes_inputs(spec) ? largest_scale(checkpoint, block, spec) : 0;
        scale > 0) {
      float& fused = fused_scales[fused_name(spec.name)];
      fused = std::max(fused, scale);
      roundings.push_back({spec.name});
    }
  }
  for (InputRounding& rounding : roundings) {
    rounding.scale = fused_scales.at(fused_name(rounding.name));
    rounding.counts = backend.arena().persistent(DType::i32, {1, 4});
    backend.zero(rounding.counts);
  }
  return roundings;
}

/// Another store's blocks, with input scales.
class RoundingWeights : public WeightStore {
 public:
  RoundingWeights(const ModelOptions& options, Backend& backend, const Checkpoint& checkpoint,
                  const TensorTable& table)
      : table_(table) {
    for (const BlockSpec& block : table.blocks) {
      roundings_.push_back(plan_block(backend, checkpoint, block));
    }
    require(!std::ranges::all_of(roundings_, [](const auto& block) { return block.empty(); }),
            checkpoint.folder().string(),
            " has no NVFP4 layer, so none can take NVFP4 activations: quantize it first");
    inner_ = options.load_weights ? options.load_weights(backend, checkpoint, table)
                                  : load_within(backend, checkpoint, table, options.memory.weights);
  }

  std::shared_ptr<const Block> block(size_t index) const override {
    auto block = std::make_shared<Block>(*inner_->block(index));
    for (const InputRounding& rounding : roundings_.at(index)) {
      Matrix& matrix = block->matrices.at(rounding.name);
      matrix.input_scale = rounding.scale;
      matrix.saturation = rounding.counts;
    }
    return block;
  }

  int64_t bytes() const override { return inner_->bytes(); }
  bool streams() const override { return inner_->streams(); }
  void prefetch(size_t index) const override { inner_->prefetch(index); }

  std::vector<Saturation> saturation(Backend& backend) const {
    std::vector<Saturation> layers;
    for (size_t index = 0; index < roundings_.size(); ++index) {
      for (const InputRounding& rounding : roundings_[index]) {
        std::array<int64_t, 2> counts{};
        backend.read(rounding.counts, counts.data());
        layers.push_back({.module = table_.blocks[index].prefix + rounding.name,
                          .input_scale = rounding.scale,
                          .blocks = counts[1],
                          .saturated = counts[0]});
      }
    }
    return layers;
  }

 private:
  const TensorTable& table_;
  std::vector<std::vector<InputRounding>> roundings_;  ///< by block
  std::unique_ptr<WeightStore> inner_;
};

}  // namespace

ModelOptions with_rounded_inputs(ModelOptions options) {
  require(!options.trainable, "a model with NVFP4 activations cannot be trained");
  options.load_weights = [options](Backend& backend, const Checkpoint& checkpoint,
                                   const TensorTable& table) -> std::unique_ptr<WeightStore> {
    return std::make_unique<RoundingWeights>(options, backend, checkpoint, table);
  };
  return options;
}

std::vector<Saturation> saturation_of(const Model& model) {
  const auto* weights = dynamic_cast<const RoundingWeights*>(&model.weights());
  return weights != nullptr ? weights->saturation(model.backend()) : std::vector<Saturation>();
}

}  // namespace nybble
