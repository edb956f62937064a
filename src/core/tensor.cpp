#include "core/tensor.h"

#include <ostream>

#include "core/error.h"

namespace nybble {

std::ostream& operator<<(std::ostream& out, Shape shape) {
  return out << '[' << shape.rows << ", " << shape.cols << ']';
}

Tensor Tensor::with_cols(int64_t cols) const {
  require(cols > 0 && size() % cols == 0, "a tensor of ", shape_, " has no view with rows of ",
          cols);
  return {data_, dtype_, {size() / cols, cols}};
}

Tensor Tensor::with_dtype(DType dtype) const {
  require(size_of(dtype) == size_of(dtype_), "a tensor of ", dtype_, " has no view as ", dtype);
  return {data_, dtype, shape_};
}

Tensor Tensor::row_range(int64_t begin, int64_t count) const {
  require(begin >= 0 && count >= 0 && begin + count <= rows(), "a tensor of ", shape_,
          " has no rows ", begin, " to ", begin + count);
  std::byte* first = data_.get() + begin * cols() * size_of(dtype_);
  return {std::shared_ptr<std::byte>(data_, first), dtype_, {count, cols()}};
}

}  // namespace nybble
