#include "nn/linear.h"

#include "ops/elementwise.h"

namespace nybble {
namespace {

Var apply(const Context& ctx, const Linear& linear, const Var& x, Product product, DType output) {
  Var y = matmul(ctx, x, linear.matrix, product, output);
  if (linear.lora != nullptr) {
    const Var low = matmul(ctx, x, linear.lora->a, product, ctx.activations);
    product.scale = linear.lora->scale;
    y = matmul_add(ctx, low, linear.lora->b, product, y);
  }
  return linear.bias ? add_bias(ctx, y, linear.bias) : y;
}

}  // namespace

Var Linear::operator()(const Context& ctx, const Var& x) const {
  return apply(ctx, *this, x, {}, ctx.activations);
}

Var Linear::to_f32(const Context& ctx, const Var& x) const {
  return apply(ctx, *this, x, {}, DType::f32);
}

Var Linear::by_expert(const Context& ctx, const Var& x, const Tensor& offsets) const {
  return apply(ctx, *this, x, {.expert_offsets = offsets}, ctx.activations);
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
