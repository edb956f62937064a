#include "ops/norm.h"

#include "ops/elementwise.h"

namespace nybble {
namespace {

Var rms_norm_result(const Context& ctx, const Var& x, const Tensor& gain, float epsilon,
                    const Tensor& y) {
  const Tensor dgain = ctx.gradient_of(gain);
  auto rule = [x, gain, epsilon, dgain](const Context& ctx, const Tensor& dy) {
    const Tensor dx = ctx.backend->empty_like(dy);
    ctx.backend->rms_norm_gradient(x.value, gain, epsilon, dy, dx, dgain);
    x.gradient.add(*ctx.backend, dx);
  };
  return ctx.result(y, x.gradient || dgain, std::move(rule));
}

}  // namespace

Var rms_norm(const Context& ctx, const Var& x, const Tensor& gain, float epsilon) {
  const Var runs = x.with_cols(gain.size());
  const Tensor y = ctx.backend->empty_like(runs.value);
  ctx.backend->rms_norm(runs.value, gain, epsilon, y);
  return rms_norm_result(ctx, runs, gain, epsilon, y).with_cols(x.cols());
}

NormedSum add_rms_norm(const Context& ctx, const Var& a, const Var& b, const Tensor& gain,
                       float epsilon) {
  require(a.value.shape() == b.value.shape() && a.cols() == gain.size(),
          "add_rms_norm: ", a.value.shape(), " and ", b.value.shape(), " with ", gain.size(),
          " gains");
  const Tensor total = ctx.backend->empty_like(a.value);
  const Tensor y = ctx.backend->empty_like(a.value);
  ctx.backend->add_rms_norm(a.value, b.value, gain, epsilon, total, y);
  const Var sum = add_result(ctx, a, b, total);
  return {sum, rms_norm_result(ctx, sum, gain, epsilon, y)};
}

Tensor layer_norm(const Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias,
                  float epsilon) {
  require(gain.size() == x.cols(), "layer_norm: ", gain.size(), " gains for rows of ", x.cols());
  Tensor y = ctx.backend->empty_like(x);
  ctx.backend->layer_norm(x, gain, bias, epsilon, y);
  return y;
}

}  // namespace nybble
