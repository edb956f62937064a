// Weights, and their use as tables of embeddings.

#include "backend/cpu/weights.h"

#include <algorithm>

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {
namespace {

int64_t row_bytes(Encoding encoding, int64_t cols) {
  if (encoding == Encoding::nvfp4) {
    return cols / 2;
  }
  return cols * (encoding == Encoding::f32 ? 4 : 2);
}

}  // namespace

const CpuWeight& cpu_weight(const Weight& weight) {
  const auto* own = dynamic_cast<const CpuWeight*>(&weight);
  require(own != nullptr, "a weight that another device holds cannot be used on the CPU");
  return *own;
}

Matrix submatrix(const Matrix& w, Range rows, Range cols) {
  Matrix part = w;
  part.data += rows.begin * w.stride + row_bytes(w.encoding, cols.begin);
  if (w.encoding == Encoding::nvfp4) {
    part.scales += rows.begin * w.scale_stride + cols.begin / kNvfp4Block;
  }
  part.rows = rows.size;
  part.cols = cols.size;
  return part;
}

Matrix submatrix(const HostMatrix& w, Range rows, Range cols) {
  const Matrix whole = {
      .encoding = w.encoding,
      .data = w.data,
      .stride = row_bytes(w.encoding, w.shape.cols),
      .scales = reinterpret_cast<const std::byte*>(w.block_scales),
      .scale_stride = w.encoding == Encoding::nvfp4 ? w.shape.cols / kNvfp4Block : 0};
  return submatrix(whole, rows, cols);
}

std::shared_ptr<const Weight> CpuBackend::load_weight(std::span<const HostMatrix> matrices) {
  require(!matrices.empty(), "a weight needs at least one matrix");
  for (const HostMatrix& matrix : matrices) {
    require(matrix.shape == matrices.front().shape, "a weight's matrices must have one shape, not ",
            matrices.front().shape, " and ", matrix.shape);
    require(matrix.encoding != Encoding::nvfp4 || matrix.shape.cols % kNvfp4Block == 0,
            "an NVFP4 matrix needs a multiple of 16 columns, but is ", matrix.shape);
  }
  return std::make_shared<CpuWeight>(std::vector<HostMatrix>(matrices.begin(), matrices.end()));
}

std::shared_ptr<const Weight> CpuBackend::view_weight(const Tensor& stacked, int64_t matrices) {
  require(supports(stacked.dtype()), "a weight cannot be of ", stacked.dtype());
  require(matrices > 0 && stacked.rows() % matrices == 0, "cannot split ", stacked.shape(),
          " into ", matrices, " matrices");
  const auto owner = std::make_shared<const Tensor>(stacked);
  const Shape shape = {stacked.rows() / matrices, stacked.cols()};
  std::vector<HostMatrix> views;
  views.reserve(matrices);
  for (int64_t i = 0; i < matrices; ++i) {
    views.push_back({.encoding = stacked.dtype() == DType::f32 ? Encoding::f32 : Encoding::bf16,
                     .shape = shape,
                     .data = address(stacked, i * shape.rows),
                     .owner = owner});
  }
  return std::make_shared<CpuWeight>(std::move(views));
}

std::shared_ptr<const Weight> CpuBackend::select_matrices(std::shared_ptr<const Weight> stack,
                                                          std::span<const int32_t> chosen) {
  stack->check_choice(chosen);
  std::vector<HostMatrix> matrices;
  for (const int32_t index : chosen) {
    matrices.push_back(cpu_weight(*stack).matrix(index));
  }
  return std::make_shared<CpuWeight>(std::move(matrices), true);
}

void CpuBackend::embed(const Weight& table, const Tensor& ids, const Tensor& y) {
  const HostMatrix& w = cpu_weight(table).matrix(0);
  const int64_t cols = w.shape.cols;
  check_indices(ids, w.shape.rows, "token");
  parallel(ids.size(), rows_per_piece(cols), [&](int64_t begin, int64_t end) {
    thread_local Scratch decoded;
    float* row = decoded.get(padded(cols));
    for (int64_t i = begin; i < end; ++i) {
      kernels_.products->decode(submatrix(w, {ids.data<int32_t>()[i], 1}, {0, cols}), row, 0);
      kernels_.rows->scale_add({1, cols}, w.global_scale, window(row, 0), {}, window(y, i));
    }
  });
}

void CpuBackend::embed_gradient(const Tensor& dy, const Tensor& ids, const Tensor& dtable) {
  check_indices(ids, dtable.rows(), "token");
  // A task owns the ids of one remainder, so that each row's sum runs in token order.
  const int64_t tasks = std::clamp<int64_t>(dy.size() / kPiece, 1, pool_.size());
  parallel(tasks, 1, [&](int64_t task, int64_t /*end*/) {
    for (int64_t i = 0; i < ids.size(); ++i) {
      if (const int64_t id = ids.data<int32_t>()[i]; id % tasks == task) {
        const Rows sum = window(dtable, id);
        kernels_.rows->scale_add({1, dy.cols()}, 1, window(dy, i), sum, sum);
      }
    }
  });
}

}  // namespace nybble::cpu
