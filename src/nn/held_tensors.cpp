#include "nn/held_tensors.h"

#include <algorithm>
#include <memory>

#include "core/error.h"

namespace nybble {
namespace {

/// What the first `cols` elements of a row take.
HostMatrix row_of(const HostMatrix& matrix, int64_t cols) {
  return {.encoding = matrix.encoding, .shape = {1, cols}};
}

void copy_rows(const void* from, int64_t stride, Interval bytes, int64_t rows, std::byte* to) {
  for (int64_t row = 0; row < rows && bytes.count > 0; ++row) {
    std::copy_n(static_cast<const std::byte*>(from) + row * stride + bytes.begin, bytes.count,
                to + row * bytes.count);
  }
}

}  // namespace

HostMatrix cut_matrix(const HostMatrix& whole, const Piece& piece) {
  const HostMatrix row = row_of(whole, whole.shape.cols);
  HostMatrix cut = whole;
  cut.shape = piece.shape();
  cut.data += piece.rows.begin * row.data_bytes();
  cut.block_scales += piece.rows.begin * row.scale_bytes();
  if (piece.cols.count == whole.shape.cols) {
    return cut;
  }

  require(whole.encoding != Encoding::nvfp4 ||
              (piece.cols.begin % kNvfp4Block == 0 && piece.cols.count % kNvfp4Block == 0),
          "columns ", piece.cols.begin, " to ", piece.cols.end(), " cut through blocks of NVFP4");
  const HostMatrix before = row_of(whole, piece.cols.begin);
  const HostMatrix kept = row_of(whole, piece.cols.count);
  const auto copy = std::make_shared<std::vector<std::byte>>(cut.data_bytes() + cut.scale_bytes());
  std::byte* scales = copy->data() + cut.data_bytes();
  copy_rows(cut.data, row.data_bytes(), {before.data_bytes(), kept.data_bytes()}, cut.shape.rows,
            copy->data());
  copy_rows(cut.block_scales, row.scale_bytes(), {before.scale_bytes(), kept.scale_bytes()},
            cut.shape.rows, scales);
  cut.data = copy->data();
  cut.block_scales = cut.scale_bytes() > 0 ? reinterpret_cast<const uint8_t*>(scales) : nullptr;
  cut.owner = copy;
  return cut;
}

HostMatrix held_matrix(const Checkpoint& checkpoint, const BlockSpec& block,
                       const TensorSpec& tensor, int64_t index) {
  const Piece piece = tensor.held();
  const std::string name = block.full_name(tensor, piece.matrices.begin + index);
  HostMatrix matrix = cut_matrix(checkpoint.matrix(name, tensor.shape), piece);
  if (piece.shape() != tensor.shape) {
    std::ranges::for_each(checkpoint.locate_matrix(name, tensor.shape).tensors(),
                          &StoredTensor::release);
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
