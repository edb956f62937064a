#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "ops/projection.h"

namespace nybble {

/// A linear layer and its adapter.
struct Linear {
  Matrix matrix;
  Tensor bias;                 ///< optional
  const Lora* lora = nullptr;  ///< optional
  bool f32 = false;            ///< the result is f32, not an activation
  LoraMix mix;                 ///< in place of `lora`
  float scale = 1;   ///< multiplies the weight and the adapter, but not the bias, nor by head
  size_t block = 0;  ///< these two tell an observer which layer it is
  std::string_view name;

  Var operator()(const Context& ctx, const Var& x, const Grouping& grouping = {}) const;

  /// The same layer with an f32 result, for logits.
  Linear in_f32() const { return {matrix, bias, lora, true, mix, scale, block, name}; }
  Linear scaled(float by) const { return {matrix, bias, lora, f32, mix, scale * by, block, name}; }

  Var to_f32(const Context& ctx, const Var& x) const { return in_f32()(ctx, x); }

  /// Each head's rows of the matrix on its own columns: [tokens, heads * in] to heads * size.
  Var by_head(const Context& ctx, const Var& x, const HeadSplit& heads) const;

  /// The transpose of that: [tokens, heads * size] to heads * in.
  Var by_head_transposed(const Context& ctx, const Var& x, const HeadSplit& heads) const;
};

/// Each layer's result for the same input, in one pass where the back end can.
std::vector<Var> apply_all(const Context& ctx, const Var& x, std::span<const Linear> layers,
                           const Grouping& grouping = {});

/// The same for a fixed list, in which a layer with no weight is skipped and has an empty result.
template <size_t kCount>
std::array<Var, kCount> apply_each(const Context& ctx, const Var& x,
                                   const Linear (&layers)[kCount]) {
  std::vector<Linear> present;
  for (const Linear& layer : layers) {
    if (layer.matrix.weight) {
      present.push_back(layer);
    }
  }
  const std::vector<Var> outputs = apply_all(ctx, x, present);
  std::array<Var, kCount> results;
  for (size_t index = 0, next = 0; index < kCount; ++index) {
    if (layers[index].matrix.weight) {
      results[index] = outputs[next++];
    }
  }
  return results;
}

/// silu(gate(x)) * up(x).
Var apply_gated(const Context& ctx, const Var& x, const Linear& gate, const Linear& up,
                const Grouping& grouping = {});

}  // namespace nybble
