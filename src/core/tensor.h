#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <memory>

#include "core/dtype.h"

namespace nybble {

/// Every tensor is a matrix: a row a token, heads side by side. A vector is one row.
struct Shape {
  int64_t rows = 0;
  int64_t cols = 0;

  int64_t size() const { return rows * cols; }
  bool operator==(const Shape&) const = default;
};

std::ostream& operator<<(std::ostream& out, Shape shape);

/// A shared handle to a contiguous row-major matrix in one back end's memory. Copies and views
/// share the elements, and a const handle does not make them const.
class Tensor {
 public:
  Tensor() = default;
  Tensor(std::shared_ptr<std::byte> data, DType dtype, Shape shape)
      : data_(std::move(data)), dtype_(dtype), shape_(shape) {}

  /// False for a default-constructed tensor, which stands for an absent optional argument.
  explicit operator bool() const { return data_ != nullptr; }

  DType dtype() const { return dtype_; }
  Shape shape() const { return shape_; }
  int64_t rows() const { return shape_.rows; }
  int64_t cols() const { return shape_.cols; }
  int64_t size() const { return shape_.size(); }
  int64_t bytes() const { return size() * size_of(dtype_); }

  template <typename T = void>
  T* data() const {
    return reinterpret_cast<T*>(data_.get());
  }

  /// Whether no other handle or view shares the elements, so that they may be overwritten.
  bool unique() const { return data_.use_count() == 1; }

  /// The same elements as rows of `cols`.
  Tensor with_cols(int64_t cols) const;

  /// The same bits as elements of another type of the same size.
  Tensor with_dtype(DType dtype) const;

  /// A view of `count` rows from `begin`.
  Tensor row_range(int64_t begin, int64_t count) const;

 private:
  std::shared_ptr<std::byte> data_;
  DType dtype_ = DType::f32;
  Shape shape_;
};

}  // namespace nybble
