#include "ops/rearrange.h"

namespace nybble {
namespace {

Tensor columns(const Context& ctx, const Tensor& x, int64_t begin, int64_t width) {
  Tensor y = ctx.empty({x.rows(), width});
  ctx.backend->copy_columns(x, begin, width, y, 0);
  return y;
}

/// An absent side stands for zeros.
Tensor joined(const Context& ctx, const Tensor& left, const Tensor& right, Shape shape) {
  Tensor y = ctx.empty(shape);
  if (!left || !right) {
    ctx.backend->zero(y);
  }
  if (left) {
    ctx.backend->copy_columns(left, 0, left.cols(), y, 0);
  }
  if (right) {
    ctx.backend->copy_columns(right, 0, right.cols(), y, shape.cols - right.cols());
  }
  return y;
}

}  // namespace

ColumnHalves split_columns(const Context& ctx, const Var& x, int64_t width) {
  require(width > 0 && width < x.cols(), "split_columns: cannot cut rows of ", x.cols(), " at ",
          width);
  const Tensor left = columns(ctx, x.value, 0, width);
  const Tensor right = columns(ctx, x.value, width, x.cols() - width);
  if (ctx.tape == nullptr || !x.gradient) {
    return {{left}, {right}};
  }
  ColumnHalves halves{Var::tracked(left), Var::tracked(right)};
  ctx.tape->record([ctx, dleft = halves.left.gradient, dright = halves.right.gradient,
                    dx = x.gradient, shape = x.value.shape()] {
    dx.add(*ctx.backend, joined(ctx, dleft.take(), dright.take(), shape));
  });
  return halves;
}

Var join_columns(const Context& ctx, const Var& left, const Var& right) {
  require(left.rows() == right.rows(), "join_columns: ", left.rows(), " rows and ", right.rows());
  const Tensor y = joined(ctx, left.value, right.value, {left.rows(), left.cols() + right.cols()});
  auto rule = [dleft = left.gradient, dright = right.gradient, width = left.cols()](
                  const Context& ctx, const Tensor& dy) {
    dleft.add(*ctx.backend, columns(ctx, dy, 0, width));
    dright.add(*ctx.backend, columns(ctx, dy, width, dy.cols() - width));
  };
  return ctx.result(y, left.gradient || right.gradient, std::move(rule));
}

Var take_rows(const Context& ctx, const Var& x, const Tensor& indices) {
  const Tensor y = ctx.empty({indices.size(), x.cols()});
  ctx.backend->gather_rows(x.value, indices, y);
  auto rule = [dx = x.gradient, shape = x.value.shape(), indices](const Context& ctx,
                                                                  const Tensor& dy) {
    const Tensor spread = ctx.empty(shape);
    ctx.backend->zero(spread);
    ctx.backend->scatter_rows(dy, indices, spread);
    dx.add(*ctx.backend, spread);
  };
  return ctx.result(y, bool{x.gradient}, std::move(rule));
}

}  // namespace nybble
