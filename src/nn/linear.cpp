#include "nn/linear.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "ops/elementwise.h"

namespace nybble {
namespace {

Projector projector_of(const Linear& layer) {
  return {layer.matrix, layer.lora, layer.f32};
}

}  // namespace

std::vector<Var> apply_all(const Context& ctx, const Var& x, std::span<const Linear> layers,
                           const Grouping& grouping) {
  std::vector<Projector> projectors;
  std::ranges::transform(layers, std::back_inserter(projectors), projector_of);
  std::vector<Var> outputs = project(ctx, x, projectors, grouping);
  for (size_t i = 0; i < layers.size(); ++i) {
    if (layers[i].bias) {
      outputs[i] = add_bias(ctx, outputs[i], layers[i].bias);
    }
  }
  return outputs;
}

Var apply_gated(const Context& ctx, const Var& x, const Linear& gate, const Linear& up,
                const Grouping& grouping) {
  if (!gate.bias && !up.bias) {
    return project_gated(ctx, x, projector_of(gate), projector_of(up), grouping);
  }
  const std::vector<Var> halves = apply_all(ctx, x, std::array{gate, up}, grouping);
  return swiglu(ctx, halves[0], halves[1]);
}

Var Linear::operator()(const Context& ctx, const Var& x, const Grouping& grouping) const {
  return apply_all(ctx, x, {this, 1}, grouping).front();
}

// In both products by head, the heads split B's rows as they split the weight's, and share A.

Var Linear::by_head(const Context& ctx, const Var& x, const HeadSplit& heads) const {
  Var y = matmul(ctx, x, matrix, {.heads = heads}, ctx.activations);
  if (lora == nullptr) {
    return y;
  }
  const auto [rank, in] = lora->a.weight->shape();
  const Var low = matmul(ctx, x.with_cols(in), lora->a, {}, ctx.activations);
  return matmul_add(ctx, low.with_cols(heads.count * rank), lora->b,
                    {.scale = lora->scale, .heads = heads}, y);
}

Var Linear::by_head_transposed(const Context& ctx, const Var& x, const HeadSplit& heads) const {
  const Product product{.transposed = true, .heads = heads};
  Var y = matmul(ctx, x, matrix, product, ctx.activations);
  if (lora == nullptr) {
    return y;
  }
  const auto [rank, in] = lora->a.weight->shape();
  const Var low = matmul(ctx, x, lora->b, product, ctx.activations);
  return matmul_add(ctx, low.with_cols(rank), lora->a, {.transposed = true, .scale = lora->scale},
                    y.with_cols(in))
      .with_cols(y.cols());
}

}  // namespace nybble
