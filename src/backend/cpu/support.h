#pragma once

// What the CPU back end's files share: windows on tensors, and working memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#include "backend/cpu/kernels.h"
#include "core/error.h"
#include "core/tensor.h"

namespace nybble::cpu {

/// The elements in one thread's piece of a simple loop: a few microseconds of work.
constexpr int64_t kPiece = 8192;

inline int64_t rows_per_piece(int64_t cols) {
  return std::max<int64_t>(1, kPiece / std::max<int64_t>(cols, 1));
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct Range {
  int64_t begin = 0;
  int64_t size = 0;
};

/// The `index`-th piece of [0, total).
inline Range piece(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min(size, total - index * size)};
}

/// A stride that holds whole vectors, and does not put every row in the same cache sets.
inline int64_t padded(int64_t cols) {
  const int64_t whole = round_up(cols, kMaxLanes);
  return whole % 64 == 0 ? whole + kMaxLanes : whole;
}

inline std::byte* address(const Tensor& tensor, int64_t row, int64_t col = 0) {
  return tensor.data<std::byte>() + (row * tensor.cols() + col) * size_of(tensor.dtype());
}

inline Rows window(const Tensor& tensor, int64_t row = 0, int64_t col = 0) {
  return {address(tensor, row, col), tensor.cols(), tensor.dtype() == DType::bf16};
}

inline Rows window(float* data, int64_t stride) {
  return {data, stride, false};
}

inline Rows window(const Rows& rows, int64_t row, int64_t col) {
  const int64_t bytes = (row * rows.stride + col) * (rows.bf16 ? 2 : 4);
  return {static_cast<std::byte*>(rows.data) + bytes, rows.stride, rows.bf16};
}

/// Refuses an index that would read or write outside a table of `limit` entries.
inline void check_indices(const Tensor& indices, int64_t limit, const char* what) {
  const auto* values = indices.data<int32_t>();
  for (int64_t i = 0; i < indices.size(); ++i) {
    require(values[i] >= 0 && values[i] < limit, what, " ", values[i],
            " is out of range: there are ", limit);
  }
}

/// Working memory that only grows. Kernels keep theirs in thread_local variables, so that they
/// stop allocating once they have seen their largest input.
class Scratch {
 public:
  /// Aligned and uninitialized. The next call may move it.
  template <typename T = float>
  T* get(int64_t count) {
    const size_t bytes = static_cast<size_t>(count) * sizeof(T);
    if (bytes > capacity_ || !data_) {
      const size_t capacity = std::max(bytes, capacity_ + capacity_ / 2);
      data_.reset(::operator new(capacity, kAlignment));
      capacity_ = capacity;
    }
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Release {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<void, Release> data_;
  size_t capacity_ = 0;
};

}  // namespace nybble::cpu
