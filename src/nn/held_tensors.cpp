#include "nn/held_tensors.h"

#include <algorithm>

#include "format/region.h"

namespace nybble {

HostMatrix held_matrix(const Checkpoint& checkpoint, const BlockSpec& block,
                       const TensorSpec& tensor, int64_t index) {
  const Piece piece = tensor.held();
  const std::string name = block.full_name(tensor, piece.matrices.begin + index);
  const StoredMatrix stored = checkpoint.locate_matrix(name, tensor.shape);
  HostMatrix matrix = read_region(stored, {piece.rows.begin, piece.cols.begin, piece.shape()});
  if (piece.shape() != tensor.shape) {
    std::ranges::for_each(stored.tensors(), &StoredTensor::release);
  }
  return matrix;
}

std::vector<HostMatrix> held_matrices(const Checkpoint& checkpoint, const BlockSpec& block,
                                      const TensorSpec& tensor) {
  std::vector<HostMatrix> matrices(tensor.held_count());
  for (int64_t index = 0; index < std::ssize(matrices); ++index) {
    matrices[index] = held_matrix(checkpoint, block, tensor, index);
  }
  return matrices;
}

std::vector<float> held_vector(const Checkpoint& checkpoint, const BlockSpec& block,
                               const TensorSpec& tensor) {
  const std::vector<float> whole = checkpoint.vector(block.full_name(tensor), tensor.shape.cols);
  const Interval cols = tensor.held().cols;
  return {whole.begin() + cols.begin, whole.begin() + cols.end()};
}

}  // namespace nybble
