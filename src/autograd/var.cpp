#include "autograd/var.h"

#include <utility>

namespace nybble {

Gradient Gradient::tracked(Shape shape) {
  Gradient gradient;
  gradient.sum_ = std::make_shared<Tensor>();
  gradient.shape_ = shape;
  return gradient;
}

void Gradient::add(Backend& backend, const Tensor& term) const {
  if (!sum_) {
    return;
  }
  require(term.size() == shape_.size(), "a gradient of ", term.shape(), " for a value of ", shape_);
  const Tensor shaped =
      term.size() > 0 ? term.with_cols(shape_.cols) : backend.empty(term.dtype(), shape_);
  if (!*sum_) {
    *sum_ = shaped;
    return;
  }
  const Tensor total = sum_->unique() ? *sum_ : backend.empty_like(*sum_);
  backend.add(*sum_, shaped, total);
  *sum_ = total;
}

Tensor Gradient::writable_sum() const {
  return sum_ && sum_->unique() ? *sum_ : Tensor();
}

Tensor Gradient::take() const {
  return sum_ ? std::exchange(*sum_, {}) : Tensor();
}

}  // namespace nybble
