#include "bench/shared_layers.h"

#include <algorithm>
#include <memory>

#include "core/random.h"
#include "nn/resident_weights.h"

namespace nybble::bench {
namespace {

/// A copy on the host of a matrix that lies on the device.
HostMatrix downloaded(Backend& backend, HostMatrix matrix) {
  const auto copy =
      std::make_shared<std::vector<std::byte>>(matrix.data_bytes() + matrix.scale_bytes());
  const auto read = [&](const void* from, int64_t bytes, std::byte* to) {
    const std::shared_ptr<std::byte> memory(copy, static_cast<std::byte*>(const_cast<void*>(from)));
    backend.read({memory, DType::i32, {1, bytes / size_of(DType::i32)}}, to);
    return to;
  };
  matrix.data = read(matrix.data, matrix.data_bytes(), copy->data());
  if (matrix.encoding == Encoding::nvfp4) {
    matrix.block_scales = reinterpret_cast<const uint8_t*>(
        read(matrix.block_scales, matrix.scale_bytes(), copy->data() + matrix.data_bytes()));
  }
  matrix.owner = copy;
  return matrix;
}

}  // namespace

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
  std::vector<HostMatrix>& stack = on_host_[tensor.name];
  if (stack.empty()) {
    for (const HostMatrix& matrix : draw(tensor)) {
      stack.push_back(downloaded(backend_, matrix));
    }
  }
  return stack.at(index);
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
