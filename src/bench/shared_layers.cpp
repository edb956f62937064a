#include "bench/shared_layers.h"

#include <algorithm>
#include <utility>

#include "core/random.h"
#include "nn/resident_weights.h"

namespace nybble::bench {

Block SharedLayers::load(const BlockSpec& spec) const {
  Block block;
  for (const TensorSpec& tensor : spec.tensors) {
    if (!tensor.is_vector()) {
      block.matrices[tensor.name] = {backend_.load_weight(draw(tensor))};
      continue;
    }
    std::vector<float> values(tensor.shape.cols);
    Random random(named_seed(seed_, spec.full_name(tensor)));
    if (tensor.role == Role::gain) {
      std::ranges::generate(values, [&] { return random.uniform() < 0.5F ? -1.0F : 1.0F; });
    }
    block.vectors[tensor.name] = backend_.upload(values);
  }
  return block;
}

Encoding SharedLayers::encoding(const BlockSpec& /*block*/, const TensorSpec& tensor,
                                int64_t /*index*/) const {
  return slice_.weight(tensor).nvfp4 ? Encoding::nvfp4 : Encoding::bf16;
}

HostMatrix SharedLayers::read(const BlockSpec& /*block*/, const TensorSpec& tensor,
                              int64_t index) const {
  if (index == 0) {
    drawn_ = draw(tensor);
  }
  return std::exchange(drawn_.at(index), {});
}

std::unique_ptr<WeightStore> SharedLayers::resident() const {
  auto blocks = std::make_unique<ResidentWeights>();
  for (const BlockSpec& spec : slice_.table.blocks) {
    blocks->add(load(spec));
  }
  return blocks;
}

std::vector<HostMatrix> SharedLayers::draw(const TensorSpec& tensor) const {
  RandomWeight weight = slice_.weight(tensor);
  weight.seed = named_seed(seed_, tensor.name);
  return random_matrices(data_, weight, tensor.role);
}

}  // namespace nybble::bench
