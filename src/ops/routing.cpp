#include "ops/routing.h"

namespace nybble {

Routing route(const Context& ctx, const Var& logits, const Tensor& bias, const RouterRule& rule) {
  require(rule.top_k <= logits.cols(), "route: cannot choose ", rule.top_k, " of ", logits.cols(),
          " experts");
  Backend& backend = *ctx.backend;
  const Shape choices{logits.rows(), rule.top_k};
  const Routes routes{.experts = backend.empty(DType::i32, choices),
                      .gates = backend.empty(DType::f32, choices)};
  const ExpertOrder order{.offsets = backend.empty(DType::i32, {1, logits.cols() + 1}),
                          .tokens = backend.empty(DType::i32, {1, choices.size()}),
                          .rows = backend.empty(DType::i32, choices)};
  backend.route_and_sort(logits.value, bias, rule, routes, order);

  auto backward = [logits, rule, experts = routes.experts](const Context& ctx,
                                                           const Tensor& dgates) {
    const Tensor dlogits = ctx.backend->empty_like(logits.value);
    ctx.backend->route_gradient(logits.value, rule, experts, dgates, dlogits);
    logits.gradient.add(*ctx.backend, dlogits);
  };
  return {ctx.result(routes.gates, bool{logits.gradient}, std::move(backward)), order,
          routes.experts};
}

Var combine(const Context& ctx, const Var& rows, const Routing& routing, const Var& shared,
            const Var& residual) {
  const Shape shape{routing.gates.rows(), rows.cols()};
  require(residual.value.shape() == shape && (!shared.value || shared.value.shape() == shape),
          "combine: cannot add ", shared.value.shape(), " and ", residual.value.shape(), " to ",
          shape);
  const Tensor y = ctx.empty(shape);
  ctx.backend->combine_and_add(rows.value, routing.order.rows, routing.gates.value,
                               {shared.value, residual.value}, y);
  auto rule = [rows, routing, dshared = shared.gradient, dresidual = residual.gradient](
                  const Context& ctx, const Tensor& dy) {
    Backend& backend = *ctx.backend;
    const Var& gates = routing.gates;
    if (rows.gradient || gates.gradient) {
      const Tensor drows = backend.empty_like(rows.value);
      const Tensor dgates = backend.empty_like(gates.value);
      backend.combine_gradient(rows.value, routing.order.rows, gates.value, dy, drows, dgates);
      rows.gradient.add(backend, drows);
      gates.gradient.add(backend, dgates);
    }
    dshared.add(backend, dy);
    dresidual.add(backend, dy);
  };
  const bool tracked =
      rows.gradient || routing.gates.gradient || shared.gradient || residual.gradient;
  return ctx.result(y, tracked, std::move(rule));
}

}  // namespace nybble
