#include "ops/matmul.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

Shape output_shape(const Var& x, const Weight& weight, const Product& product) {
  const int64_t heads = std::max<int64_t>(product.heads.count, 1);
  int64_t in = weight.shape().cols * heads;
  int64_t out = product.heads.count > 0 ? product.heads.size * heads : weight.shape().rows;
  if (product.transposed) {
    std::swap(in, out);
  }
  require(x.cols() == in, "matmul: a weight of ", weight.shape(), " takes rows of ", in, ", not ",
          x.cols());
  const int64_t groups = product.expert_offsets ? product.expert_offsets.size() - 1 : 1;
  require(groups == weight.matrices(), "matmul: ", groups, " groups of rows for ",
          weight.matrices(), " matrices");
  return {x.rows(), out};
}

/// The input gradient is the same product on the same bytes, contracted the other way.
void add_input_gradient(const Context& ctx, const Tensor& dy, const Weight& weight, Product product,
                        const Gradient& gradient, Shape shape) {
  product.transposed = !product.transposed;
  const Tensor sum = gradient.writable_sum();
  product.accumulate = static_cast<bool>(sum);
  const Tensor dx = sum ? sum.with_cols(shape.cols) : ctx.empty(shape);
  ctx.backend->matmul(dy, weight, product, dx);
  if (!sum) {
    gradient.add(*ctx.backend, dx);
  }
}

Var multiply_into(const Context& ctx, const Var& x, const Matrix& matrix, const Product& product,
                  const Var& y) {
  ctx.backend->matmul(x.value, *matrix.weight, product, y.value);
  const Tensor dw = ctx.gradient_of(matrix.source);
  // A frozen weight's rule does not need x, and so does not keep it.
  auto rule = [input = dw ? x.value : Tensor(), dx = x.gradient, shape = x.value.shape(),
               dsum = y.gradient, weight = matrix.weight, dw,
               product](const Context& ctx, const Tensor& output_gradient) {
    const Tensor dy = as_activation(ctx, output_gradient);
    if (dw) {
      ctx.backend->matmul_weight_gradient(input, dy, product, dw);
    }
    if (dx) {
      add_input_gradient(ctx, dy, *weight, product, dx, shape);
    }
    dsum.add(*ctx.backend, dy);
  };
  return ctx.result(y.value, x.gradient || y.gradient || dw, std::move(rule));
}

}  // namespace

Tensor as_activation(const Context& ctx, const Tensor& tensor) {
  if (tensor.dtype() == ctx.activations) {
    return tensor;
  }
  Tensor converted = ctx.empty(tensor.shape());
  ctx.backend->convert(tensor, converted);
  return converted;
}

Var matmul(const Context& ctx, const Var& x, const Matrix& matrix, const Product& product,
           DType output) {
  const Tensor y = ctx.backend->empty(output, output_shape(x, *matrix.weight, product));
  return multiply_into(ctx, x, matrix, product, {y});
}

Var matmul_add(const Context& ctx, const Var& x, const Matrix& matrix, Product product,
               const Var& sum) {
  const Shape shape = output_shape(x, *matrix.weight, product);
  require(sum.value.shape() == shape, "matmul: cannot add ", shape, " to ", sum.value.shape());
  product.accumulate = true;
  return multiply_into(ctx, x, matrix, product, sum);
}

Var embed(const Context& ctx, const Matrix& table, const Tensor& ids) {
  const Tensor y = ctx.empty({ids.size(), table.weight->shape().cols});
  ctx.backend->embed(*table.weight, ids, y);
  const Tensor dtable = ctx.gradient_of(table.source);
  return ctx.result(y, bool{dtable}, [ids, dtable](const Context& ctx, const Tensor& dy) {
    ctx.backend->embed_gradient(dy, ids, dtable);
  });
}

}  // namespace nybble
