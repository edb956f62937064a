#include "ops/norm.h"

namespace nybble {

Var rms_norm(const Context& ctx, const Var& x, const Tensor& gain, float epsilon) {
  const Var runs = x.with_cols(gain.size());
  const Tensor y = ctx.backend->empty_like(runs.value);
  ctx.backend->rms_norm(runs.value, gain, epsilon, y);
  const Tensor dgain = ctx.gradient_of(gain);
  auto rule = [runs, gain, epsilon, dgain](const Context& ctx, const Tensor& dy) {
    const Tensor dx = ctx.backend->empty_like(dy);
    ctx.backend->rms_norm_gradient(runs.value, gain, epsilon, dy, dx, dgain);
    runs.gradient.add(*ctx.backend, dx);
  };
  return ctx.result(y, x.gradient || dgain, std::move(rule)).with_cols(x.cols());
}

Tensor layer_norm(const Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias,
                  float epsilon) {
  require(gain.size() == x.cols(), "layer_norm: ", gain.size(), " gains for rows of ", x.cols());
  Tensor y = ctx.backend->empty_like(x);
  ctx.backend->layer_norm(x, gain, bias, epsilon, y);
  return y;
}

}  // namespace nybble
