#include "ops/rearrange.h"

#include <utility>

namespace nybble {
namespace {

Tensor joined(const Context& ctx, const Strip& left, const Strip& right = {}) {
  Tensor y = ctx.empty({left.x.rows(), left.width + right.width});
  ctx.backend->join_strips(left, right, {}, y);
  return y;
}

/// Takes a gradient's sum, or zeros if nothing was added to it.
Strip take_strip(const Context& ctx, const Gradient& gradient, Shape shape) {
  Tensor sum = gradient.take();
  if (!sum) {
    sum = ctx.empty(shape);
    ctx.backend->zero(sum);
  }
  return {.x = sum, .width = shape.cols};
}

/// The gradient rule of one side of a join, which begins at column `first`.
class JoinedSide {
 public:
  JoinedSide(const Context& ctx, const Columns& side, int64_t first)
      : strip_(side.strip),
        dx_(side.gradient),
        dgain_(strip_.gain ? ctx.gradient_of(strip_.gain) : Tensor()),
        first_(first) {
    if (!strip_.gain) {
      strip_.x = {};  // only a norm's gradient needs its input
    }
  }

  bool tracked() const { return dx_ || dgain_; }

  void backward(const Context& ctx, const Tensor& dy) const {
    if (!tracked()) {
      return;
    }
    Tensor dx = joined(ctx, {.x = dy,
                             .begin = first_,
                             .width = strip_.width,
                             .angles = strip_.angles,
                             .interleaved = strip_.interleaved,
                             .inverse = !strip_.inverse});
    if (strip_.gain) {
      const Tensor x = joined(ctx, {.x = strip_.x, .begin = strip_.begin, .width = strip_.width});
      const Tensor dnormed = std::exchange(dx, ctx.backend->empty_like(x));
      ctx.backend->rms_norm_gradient(x, strip_.gain, strip_.epsilon, dnormed, dx, dgain_);
    }
    dx_.add(*ctx.backend, dx);
  }

 private:
  Strip strip_;
  Gradient dx_;
  Tensor dgain_;
  int64_t first_;
};

Tensor repeated(Backend& backend, const Tensor& x, const Repeats& repeats) {
  Tensor y = backend.empty(x.dtype(), {repeats.sources.size(), x.cols()});
  backend.gather_rows(x, repeats.sources, y);
  return y;
}

Tensor summed(Backend& backend, const Tensor& x, const Repeats& repeats) {
  Tensor y = backend.empty(x.dtype(), {repeats.copies.rows(), x.cols()});
  backend.combine(x, repeats.copies, {}, y);
  return y;
}

}  // namespace

Columns Columns::normed(const Tensor& gain, float epsilon) const {
  require(gain.size() == strip.width, "normed: ", gain.size(), " gains for ", strip.width,
          " columns");
  require(!strip.gain && !strip.angles, "columns can be normed or rotated only once");
  Columns result = *this;
  result.strip.gain = gain;
  result.strip.epsilon = epsilon;
  return result;
}

Columns Columns::rotated(const Tensor& angles, bool interleaved) const {
  const bool divides = angles.rows() > 0 && strip.x.rows() % angles.rows() == 0;
  require(angles.cols() <= strip.width && (divides || strip.x.rows() == 0), "rotated: angles of ",
          angles.shape(), " do not fit ", strip.x.rows(), " heads of ", strip.width);
  require(!strip.gain && !strip.angles, "columns can be normed or rotated only once");
  Columns result = *this;
  result.strip.angles = angles;
  result.strip.interleaved = interleaved;
  return result;
}

ColumnHalves split_columns(const Context& ctx, const Var& x, int64_t width) {
  require(width > 0 && width < x.cols(), "split_columns: cannot cut rows of ", x.cols(), " at ",
          width);
  const Shape left{x.rows(), width};
  const Shape right{x.rows(), x.cols() - width};
  ColumnHalves halves{.left = {{.x = x.value, .width = left.cols}},
                      .right = {{.x = x.value, .begin = width, .width = right.cols}}};
  if (ctx.tape == nullptr || !x.gradient) {
    return halves;
  }
  halves.left.gradient = Gradient::tracked(left);
  halves.right.gradient = Gradient::tracked(right);
  ctx.tape->record([ctx, left, right, dleft = halves.left.gradient, dright = halves.right.gradient,
                    dx = x.gradient] {
    dx.add(*ctx.backend, joined(ctx, take_strip(ctx, dleft, left), take_strip(ctx, dright, right)));
  });
  return halves;
}

Var join_columns(const Context& ctx, const Columns& left, const Columns& right) {
  require(right.strip.width == 0 || left.strip.x.rows() == right.strip.x.rows(),
          "join_columns: ", left.strip.x.rows(), " rows and ", right.strip.x.rows());
  const JoinedSide first(ctx, left, 0);
  const JoinedSide second(ctx, right, left.strip.width);
  auto rule = [first, second](const Context& ctx, const Tensor& dy) {
    first.backward(ctx, dy);
    second.backward(ctx, dy);
  };
  return ctx.result(joined(ctx, left.strip, right.strip), first.tracked() || second.tracked(),
                    std::move(rule));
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

Var row_range(const Context& ctx, const Var& x, int64_t begin, int64_t count) {
  auto rule = [dx = x.gradient, shape = x.value.shape(), begin](const Context& ctx,
                                                                const Tensor& dy) {
    const Tensor padded = ctx.empty(shape);
    ctx.backend->zero(padded);
    ctx.backend->convert(dy, padded.row_range(begin, dy.rows()));
    dx.add(*ctx.backend, padded);
  };
  return ctx.result(x.value.row_range(begin, count), bool{x.gradient}, std::move(rule));
}

Var repeat_rows(const Context& ctx, const Var& x, const Repeats& repeats) {
  auto rule = [dx = x.gradient, repeats](const Context& ctx, const Tensor& dy) {
    dx.add(*ctx.backend, summed(*ctx.backend, dy, repeats));
  };
  return ctx.result(repeated(*ctx.backend, x.value, repeats), bool{x.gradient}, std::move(rule));
}

Var sum_repeats(const Context& ctx, const Var& x, const Repeats& repeats) {
  auto rule = [dx = x.gradient, repeats](const Context& ctx, const Tensor& dy) {
    dx.add(*ctx.backend, repeated(*ctx.backend, dy, repeats));
  };
  return ctx.result(summed(*ctx.backend, x.value, repeats), bool{x.gradient}, std::move(rule));
}

}  // namespace nybble
