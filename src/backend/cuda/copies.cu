// Copies and sums, eight elements a thread.

#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"

namespace nybble::cuda {
namespace {

/// One end of a copy, counted in 16-bit units so that it serves every type.
struct Rows {
  uint16_t* first;
  int64_t pitch;
  const int* indices;  ///< or null, for rows in order

  Rows(const Tensor& tensor, int64_t first_col, const Tensor& row_indices = {})
      : first(tensor.data<uint16_t>() + units(tensor, first_col)),
        pitch(units(tensor, tensor.cols())),
        indices(row_indices.data<int>()) {}

  static int64_t units(const Tensor& tensor, int64_t cols) {
    return cols * size_of(tensor.dtype()) / 2;
  }

  __device__ uint16_t* operator[](const Place& at) const {
    return first + (indices != nullptr ? indices[at.row] : at.row) * pitch + at.col;
  }
};

void copy_rows(const Device& device, const Rows& from, const Rows& to, Shape units) {
  for_each_pack(device, units, [=] __device__(Place at) {
    store_raw(to[at], at.count, load_raw(from[at], at.count));
  });
}

void require_same_type(const Tensor& x, const Tensor& y) {
  require(x.dtype() == y.dtype(), "cannot copy ", x.dtype(), " into ", y.dtype());
}

}  // namespace

void convert(const Device& device, const Tensor& x, const Tensor& y) {
  if (x.dtype() == y.dtype()) {
    device.copy(x.data(), y.data(), x.bytes());
    return;
  }
  const Floats in(x);
  const Floats out(y);
  for_each_pack(device, flat(x), [=] __device__(Place at) {
    out.store(at.index, at.count, in.load(at.index, at.count));
  });
}

void copy_columns(const Device& device, const Tensor& x, int64_t x_begin, int64_t width,
                  const Tensor& y, int64_t y_begin) {
  require_same_type(x, y);
  copy_rows(device, Rows(x, x_begin), Rows(y, y_begin), {x.rows(), Rows::units(x, width)});
}

void gather_rows(const Device& device, const Tensor& x, const Tensor& indices, const Tensor& y) {
  require_same_type(x, y);
  copy_rows(device, Rows(x, 0, indices), Rows(y, 0), {y.rows(), Rows::units(y, y.cols())});
}

void scatter_rows(const Device& device, const Tensor& x, const Tensor& indices, const Tensor& y) {
  require_same_type(x, y);
  copy_rows(device, Rows(x, 0), Rows(y, 0, indices), {x.rows(), Rows::units(x, x.cols())});
}

void copy_entries(const Device& device, const Tensor& x, const Tensor& pairs, const Tensor& y) {
  const int* from = x.data<int>();
  const int* places = pairs.data<int>();
  int* to = y.data<int>();
  for_each(device, pairs.size() / 2,
           [=] __device__(int64_t i) { to[places[2 * i + 1]] = from[places[2 * i]]; });
}

void keep_rows(const Device& device, const Tensor& owners, const Tensor& rows, int32_t owner,
               const Tensor& x) {
  const int* owner_of = owners.data<int>();
  const int* picks = rows.data<int>();
  const Floats out(x);
  for_each_pack(device, x.shape(), [=] __device__(Place at) {
    if (owner_of[picks != nullptr ? picks[at.row] : at.row] != owner) {
      out.store(at.index, at.count, Pack{});
    }
  });
}

void add(const Device& device, const Tensor& a, const Tensor& b, const Tensor& y) {
  const Floats left(a);
  const Floats right(b);
  const Floats out(y);
  for_each_pack(device, flat(y), [=] __device__(Place at) {
    out.store(at.index, at.count, left.load(at.index, at.count) + right.load(at.index, at.count));
  });
}

void add_bias(const Device& device, const Tensor& x, const Tensor& bias, const Tensor& y) {
  const Floats in(x);
  const float* row = bias.data<float>();
  const Floats out(y);
  for_each_pack(device, y.shape(), [=] __device__(Place at) {
    out.store(at.index, at.count, in.load(at.index, at.count) + load(row + at.col, at.count));
  });
}

void bias_gradient(const Device& device, const Tensor& dy, const Tensor& dbias) {
  const bf16* values = activations(dy);
  const int64_t cols = dy.cols();
  const auto element = [=] __device__(int64_t row, int64_t col) -> float {
    return values[row * cols + col];
  };
  add_column_sums(device, dy.shape(), element, dbias);
}

void add_rows(const Device& device, const Tensor& partials, const Tensor& sums) {
  const float* in = partials.data<float>();
  float* out = sums.data<float>();
  const Shape shape = partials.shape();
  for_each(device, shape.cols, [=] __device__(int64_t col) {
    float sum = 0;
    for (int64_t row = 0; row < shape.rows; ++row) {
      sum += in[row * shape.cols + col];
    }
    out[col] += sum;
  });
}

}  // namespace nybble::cuda
