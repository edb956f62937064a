#include "nn/weight_source.h"

#include <algorithm>

#include "nn/held_tensors.h"

namespace nybble {

Block CheckpointSource::load(const BlockSpec& spec) const {
  Block block;
  for (const TensorSpec& tensor : spec.tensors) {
    Block one = load_block(backend_, checkpoint_, {spec.prefix, {tensor}},
                           is_trained(tensor) ? routers_ : nullptr);
    block.matrices.merge(one.matrices);
    block.vectors.merge(one.vectors);
  }
  return block;
}

Encoding CheckpointSource::encoding(const BlockSpec& block, const TensorSpec& tensor,
                                    int64_t index) const {
  return locate(block, tensor, index).encoding;
}

HostMatrix CheckpointSource::read(const BlockSpec& block, const TensorSpec& tensor,
                                  int64_t index) const {
  HostMatrix matrix = held_matrix(checkpoint_, block, tensor, index);
  const auto release = [bytes = matrix.owner, stored = locate(block, tensor, index)](const void*) {
    std::ranges::for_each(stored.tensors(), &StoredTensor::release);
  };
  matrix.owner = std::shared_ptr<const void>(matrix.data, release);
  return matrix;
}

StoredMatrix CheckpointSource::locate(const BlockSpec& block, const TensorSpec& tensor,
                                      int64_t index) const {
  const int64_t expert = tensor.held().matrices.begin + index;
  return checkpoint_.locate_matrix(block.full_name(tensor, expert), tensor.shape);
}

}  // namespace nybble
