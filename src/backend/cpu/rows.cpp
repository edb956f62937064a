// Copies, sums, normalization and activation. Threads take pieces of rows or of elements.

#include <algorithm>
#include <cstring>

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {
namespace {

/// Exact when the types agree, as they must for i32.
void copy(const Kernels& kernels, int64_t count, const Tensor& x, int64_t x_index, const Tensor& y,
          int64_t y_index) {
  if (x.dtype() == y.dtype()) {
    std::memmove(address(y, 0, y_index), address(x, 0, x_index), count * size_of(x.dtype()));
  } else {
    kernels.rows->convert({1, count}, window(x, 0, x_index), window(y, 0, y_index));
  }
}

/// The one row of `row`, seen as every row.
Rows repeated(const Tensor& row, int64_t col = 0) {
  return window(row.data<float>() + col, 0);
}

}  // namespace

void CpuBackend::convert(const Tensor& x, const Tensor& y) {
  parallel(x.size(), 2 * kPiece,
           [&](int64_t begin, int64_t end) { copy(kernels_, end - begin, x, begin, y, begin); });
}

void CpuBackend::copy_columns(const Tensor& x, int64_t x_begin, int64_t width, const Tensor& y,
                              int64_t y_begin) {
  parallel(x.rows(), rows_per_piece(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      copy(kernels_, width, x, row * x.cols() + x_begin, y, row * y.cols() + y_begin);
    }
  });
}

void CpuBackend::gather_rows(const Tensor& x, const Tensor& indices, const Tensor& y) {
  check_indices(indices, x.rows(), "row");
  const int64_t cols = x.cols();
  parallel(indices.size(), rows_per_piece(cols), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      copy(kernels_, cols, x, indices.data<int32_t>()[i] * cols, y, i * cols);
    }
  });
}

void CpuBackend::scatter_rows(const Tensor& x, const Tensor& indices, const Tensor& y) {
  check_indices(indices, y.rows(), "row");
  const int64_t cols = x.cols();
  parallel(indices.size(), rows_per_piece(cols), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      copy(kernels_, cols, x, i * cols, y, indices.data<int32_t>()[i] * cols);
    }
  });
}

void CpuBackend::copy_entries(const Tensor& x, const Tensor& pairs, const Tensor& y) {
  for (int64_t i = 0; i < pairs.size(); i += 2) {
    const int64_t from = pairs.data<int32_t>()[i];
    const int64_t to = pairs.data<int32_t>()[i + 1];
    require(from >= 0 && from < x.size() && to >= 0 && to < y.size(), "cannot copy entry ", from,
            " of ", x.size(), " to entry ", to, " of ", y.size());
    y.data<int32_t>()[to] = x.data<int32_t>()[from];
  }
}

void CpuBackend::keep_rows(const Tensor& owners, const Tensor& rows, int32_t owner,
                           const Tensor& x) {
  for (int64_t row = 0; row < x.rows(); ++row) {
    if (owners.data<int32_t>()[rows ? rows.data<int32_t>()[row] : row] != owner) {
      std::fill(address(x, row), address(x, row + 1), std::byte{0});
    }
  }
}

void CpuBackend::add(const Tensor& a, const Tensor& b, const Tensor& y) {
  parallel(a.size(), 2 * kPiece, [&](int64_t begin, int64_t end) {
    kernels_.rows->scale_add({1, end - begin}, 1, window(a, 0, begin), window(b, 0, begin),
                             window(y, 0, begin));
  });
}

void CpuBackend::add_bias(const Tensor& x, const Tensor& bias, const Tensor& y) {
  parallel(x.rows(), rows_per_piece(x.cols()), [&](int64_t begin, int64_t end) {
    kernels_.rows->scale_add({end - begin, x.cols()}, 1, window(x, begin), repeated(bias),
                             window(y, begin));
  });
}

void CpuBackend::bias_gradient(const Tensor& dy, const Tensor& dbias) {
  // Threads take columns, so that each sum runs in row order.
  parallel(dy.cols(), 128, [&](int64_t begin, int64_t end) {
    const Rows sums = repeated(dbias, begin);
    kernels_.rows->scale_add({dy.rows(), end - begin}, 1, window(dy, 0, begin), sums, sums);
  });
}

void CpuBackend::rms_norm(const Tensor& x, const Tensor& gain, float epsilon, const Tensor& y) {
  const Norm norm = {gain.data<float>(), nullptr, epsilon};
  parallel(x.rows(), rows_per_piece(x.cols()), [&](int64_t begin, int64_t end) {
    kernels_.rows->rms_norm({end - begin, x.cols()}, window(x, begin), norm, window(y, begin));
  });
}

void CpuBackend::rms_norm_gradient(const Tensor& x, const Tensor& gain, float epsilon,
                                   const Tensor& dy, const Tensor& dx, const Tensor& dgain) {
  // Each piece of rows has its own sum for the gain, and these are added in order.
  constexpr int64_t kMostPieces = 256;
  const Norm norm = {gain.data<float>(), nullptr, epsilon};
  const int64_t cols = x.cols();
  const int64_t grain = std::max(rows_per_piece(cols), ceil_div(x.rows(), kMostPieces));
  const Tensor sums = dgain ? empty(DType::f32, {ceil_div(x.rows(), grain), cols}) : Tensor();
  parallel(x.rows(), grain, [&](int64_t begin, int64_t end) {
    float* sum = nullptr;
    if (sums) {
      sum = sums.data<float>() + begin / grain * cols;
      std::fill_n(sum, cols, 0.0F);
    }
    kernels_.rows->rms_norm_gradient({end - begin, cols}, window(x, begin), norm, window(dy, begin),
                                     window(dx, begin), sum);
  });
  if (sums) {
    bias_gradient(sums, dgain);
  }
}

void CpuBackend::layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, float epsilon,
                            const Tensor& y) {
  const Norm norm = {gain.data<float>(), bias.data<float>(), epsilon};
  parallel(x.rows(), rows_per_piece(x.cols()), [&](int64_t begin, int64_t end) {
    kernels_.rows->layer_norm({end - begin, x.cols()}, window(x, begin), norm, window(y, begin));
  });
}

void CpuBackend::swiglu(const Tensor& gate, const Tensor& up, const Tensor& y) {
  parallel(gate.size(), kPiece, [&](int64_t begin, int64_t end) {
    kernels_.rows->swiglu(end - begin, window(gate, 0, begin), window(up, 0, begin),
                          window(y, 0, begin));
  });
}

void CpuBackend::swiglu_gradient(const Tensor& gate, const Tensor& up, const Tensor& dy,
                                 const Tensor& dgate, const Tensor& dup) {
  parallel(gate.size(), kPiece, [&](int64_t begin, int64_t end) {
    kernels_.rows->swiglu_gradient(end - begin, window(gate, 0, begin), window(up, 0, begin),
                                   window(dy, 0, begin), window(dgate, 0, begin),
                                   window(dup, 0, begin));
  });
}

}  // namespace nybble::cpu
