#include "nn/linear.h"

#include <array>

#include "nn/observer.h"
#include "ops/elementwise.h"

namespace nybble {
namespace {

/// Also shows the input to the observer.
Projector projector_of(const Context& ctx, const Linear& layer, const Var& x,
                       const Grouping& grouping) {
  if (ctx.observer != nullptr) {
    ctx.observer->input(ctx, layer.block, layer.name, x.value, grouping);
  }
  return {layer.matrix, layer.lora, layer.f32, layer.mix, layer.scale};
}

/// Calls add(lora, own) for each of the layer's adapters. own(low) is `low`, with zeros in the rows
/// of other adapters' tokens.
template <typename Add>
void for_each_lora(const Context& ctx, const Linear& layer, const Add& add) {
  if (layer.lora != nullptr) {
    add(*layer.lora, [](Var low) { return low; });
  }
  layer.mix.for_each([&](const Lora& lora, int32_t owner) {
    add(lora, [&](Var low) {
      ctx.backend->keep_rows(layer.mix.owners, {}, owner, low.value);
      return low;
    });
  });
}

}  // namespace

std::vector<Var> apply_all(const Context& ctx, const Var& x, std::span<const Linear> layers,
                           const Grouping& grouping) {
  std::vector<Projector> projectors;
  for (const Linear& layer : layers) {
    projectors.push_back(projector_of(ctx, layer, x, grouping));
  }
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
    const Projector first = projector_of(ctx, gate, x, grouping);
    return project_gated(ctx, x, first, projector_of(ctx, up, x, grouping), grouping);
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
  for_each_lora(ctx, *this, [&](const Lora& factors, const auto& own) {
    const auto [rank, in] = factors.a.weight->shape();
    const Var low = matmul(ctx, x.with_cols(in), factors.a, {}, ctx.activations);
    y = matmul_add(ctx, own(low.with_cols(heads.count * rank)), factors.b,
                   {.scale = factors.scale, .heads = heads}, y);
  });
  return y;
}

Var Linear::by_head_transposed(const Context& ctx, const Var& x, const HeadSplit& heads) const {
  const Product product{.transposed = true, .heads = heads};
  Var y = matmul(ctx, x, matrix, product, ctx.activations);
  for_each_lora(ctx, *this, [&](const Lora& factors, const auto& own) {
    const auto [rank, in] = factors.a.weight->shape();
    const Var low = own(matmul(ctx, x, factors.b, product, ctx.activations));
    y = matmul_add(ctx, low.with_cols(rank), factors.a,
                   {.transposed = true, .scale = factors.scale}, y.with_cols(in))
            .with_cols(y.cols());
  });
  return y;
}

}  // namespace nybble
