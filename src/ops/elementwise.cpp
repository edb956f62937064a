#include "ops/elementwise.h"

namespace nybble {

Var add(const Context& ctx, const Var& a, const Var& b) {
  require(a.value.shape() == b.value.shape(), "add: ", a.value.shape(), " and ", b.value.shape());
  const Tensor y = ctx.backend->empty_like(a.value);
  ctx.backend->add(a.value, b.value, y);
  return add_result(ctx, a, b, y);
}

Var add_result(const Context& ctx, const Var& a, const Var& b, const Tensor& y) {
  auto rule = [da = a.gradient, db = b.gradient](const Context& ctx, const Tensor& dy) {
    da.add(*ctx.backend, dy);
    db.add(*ctx.backend, dy);
  };
  return ctx.result(y, a.gradient || b.gradient, std::move(rule));
}

Var add_bias(const Context& ctx, const Var& x, const Tensor& bias) {
  require(bias.size() == x.cols(), "add_bias: ", bias.size(), " biases for rows of ", x.cols());
  const Tensor y = ctx.backend->empty_like(x.value);
  ctx.backend->add_bias(x.value, bias, y);
  const Tensor dbias = ctx.gradient_of(bias);
  auto rule = [dx = x.gradient, dbias](const Context& ctx, const Tensor& dy) {
    if (dbias) {
      ctx.backend->bias_gradient(dy, dbias);
    }
    dx.add(*ctx.backend, dy);
  };
  return ctx.result(y, x.gradient || dbias, std::move(rule));
}

Var swiglu(const Context& ctx, const Var& gate, const Var& up) {
  require(gate.value.shape() == up.value.shape(), "swiglu: ", gate.value.shape(), " and ",
          up.value.shape());
  const Tensor y = ctx.backend->empty_like(gate.value);
  ctx.backend->swiglu(gate.value, up.value, y);
  return swiglu_result(ctx, gate, up, y);
}

Var swiglu_result(const Context& ctx, const Var& gate, const Var& up, const Tensor& y) {
  auto rule = [gate, up](const Context& ctx, const Tensor& dy) {
    const Tensor dgate = ctx.backend->empty_like(dy);
    const Tensor dup = ctx.backend->empty_like(dy);
    ctx.backend->swiglu_gradient(gate.value, up.value, dy, dgate, dup);
    gate.gradient.add(*ctx.backend, dgate);
    up.gradient.add(*ctx.backend, dup);
  };
  return ctx.result(y, gate.gradient || up.gradient, std::move(rule));
}

}  // namespace nybble
