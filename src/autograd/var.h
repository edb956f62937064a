#pragma once

#include <memory>

#include "backend/backend.h"
#include "core/tensor.h"

namespace nybble {

/// Where the gradient of one value collects. It does not keep the value alive.
class Gradient {
 public:
  /// That of a value which nothing trainable led to. Adding to it does nothing.
  Gradient() = default;
  static Gradient tracked(Shape shape);

  explicit operator bool() const { return sum_ != nullptr; }

  /// `term` has the value's elements, in any shape.
  void add(Backend& backend, const Tensor& term) const;

  /// The sum so far, which a kernel may add to in place; absent if there is none, or it is shared.
  Tensor writable_sum() const;

  /// Removes and returns the sum; absent if nothing was added.
  Tensor take() const;

 private:
  std::shared_ptr<Tensor> sum_;
  Shape shape_;
};

/// A value in the forward pass.
struct Var {
  Tensor value;
  Gradient gradient;

  static Var tracked(const Tensor& value) { return {value, Gradient::tracked(value.shape())}; }

  int64_t rows() const { return value.rows(); }
  int64_t cols() const { return value.cols(); }
  Var with_cols(int64_t cols) const { return {value.with_cols(cols), gradient}; }
};

}  // namespace nybble
