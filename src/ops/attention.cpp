#include "ops/attention.h"

namespace nybble {

Var attend(const Context& ctx, const Var& queries, const Var& keys, const Var& values,
           Attention attention) {
  require(queries.cols() == attention.heads * attention.key_dim &&
              keys.cols() == attention.key_heads * attention.key_dim,
          "attend: queries of ", queries.value.shape(), " and keys of ", keys.value.shape(),
          " do not hold ", attention.heads, " and ", attention.key_heads, " heads of ",
          attention.key_dim);
  attention.queries = queries.value;
  attention.keys = keys.value;
  attention.values = values.value;
  const AttentionOutput output{
      .values = ctx.empty({queries.rows(), attention.heads * attention.value_dim}),
      .log_sum_exp = ctx.backend->empty(DType::f32, {queries.rows(), attention.heads})};
  ctx.backend->attend(attention, output);

  auto rule = [attention, output, dqueries = queries.gradient, dkeys = keys.gradient,
               dvalues = values.gradient](const Context& ctx, const Tensor& dy) {
    Backend& backend = *ctx.backend;
    const AttentionGradients gradients{
        .queries = backend.empty_like(attention.queries),
        .keys = backend.empty_like(attention.keys),
        .values = attention.values ? backend.empty_like(attention.values) : Tensor()};
    backend.attend_gradient(attention, output, dy, gradients);
    dqueries.add(backend, gradients.queries);
    dkeys.add(backend, gradients.keys);
    dvalues.add(backend, gradients.values);
  };
  const bool tracked = queries.gradient || keys.gradient || values.gradient;
  return ctx.result(output.values, tracked, std::move(rule));
}

Tensor select_keys(const Context& ctx, const Indexing& indexing, int64_t top_k) {
  require(indexing.queries.cols() == indexing.weights.cols() * indexing.keys.cols(),
          "select_keys: queries of ", indexing.queries.shape(), " do not hold ",
          indexing.weights.cols(), " heads of ", indexing.keys.cols());
  Tensor selection = ctx.backend->empty(DType::i32, {indexing.queries.rows(), top_k});
  ctx.backend->select_keys(indexing, selection);
  return selection;
}

}  // namespace nybble
