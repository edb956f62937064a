#include "ops/routing.h"

namespace nybble {

Routing route(const Context& ctx, const Var& logits, const Tensor& bias, const RouterRule& rule) {
  require(rule.top_k <= logits.cols(), "route: cannot choose ", rule.top_k, " of ", logits.cols(),
          " experts");
  Backend& backend = *ctx.backend;
  const Shape choices{logits.rows(), rule.top_k};
  const Routes routes{.experts = backend.empty(DType::i32, choices),
                      .gates = backend.empty(DType::f32, choices)};
  backend.route(logits.value, bias, rule, routes);
  const ExpertOrder order{.offsets = backend.empty(DType::i32, {1, logits.cols() + 1}),
                          .tokens = backend.empty(DType::i32, {1, choices.size()}),
                          .rows = backend.empty(DType::i32, choices)};
  backend.sort_by_expert(routes.experts, order);

  auto backward = [logits, rule, experts = routes.experts](const Context& ctx,
                                                           const Tensor& dgates) {
    const Tensor dlogits = ctx.backend->empty_like(logits.value);
    ctx.backend->route_gradient(logits.value, rule, experts, dgates, dlogits);
    logits.gradient.add(*ctx.backend, dlogits);
  };
  return {ctx.result(routes.gates, bool{logits.gradient}, std::move(backward)), order};
}

Var combine(const Context& ctx, const Var& rows, const Routing& routing) {
  const Tensor y = ctx.empty({routing.gates.rows(), rows.cols()});
  ctx.backend->combine(rows.value, routing.order.rows, routing.gates.value, y);
  auto rule = [rows, routing](const Context& ctx, const Tensor& dy) {
    Backend& backend = *ctx.backend;
    const Var& gates = routing.gates;
    const Tensor drows = backend.empty_like(rows.value);
    const Tensor dgates = backend.empty_like(gates.value);
    backend.combine_gradient(rows.value, routing.order.rows, gates.value, dy, drows, dgates);
    rows.gradient.add(backend, drows);
    gates.gradient.add(backend, dgates);
  };
  return ctx.result(y, rows.gradient || routing.gates.gradient, std::move(rule));
}

}  // namespace nybble
