#pragma once

#include "ops/matmul.h"

namespace nybble {

/// A low-rank update, scale * B A, with factors for each matrix of the weight that it adapts.
struct Lora {
  Matrix a;  ///< [rank, in]
  Matrix b;  ///< [out, rank]
  float scale = 1;
};

/// A linear layer and its adapter. The merged weight is never formed.
struct Linear {
  Matrix matrix;
  Tensor bias;                 ///< optional
  const Lora* lora = nullptr;  ///< optional

  Var operator()(const Context& ctx, const Var& x) const;

  /// The same with an f32 result, for logits.
  Var to_f32(const Context& ctx, const Var& x) const;

  /// Each expert's matrix on its own rows.
  Var by_expert(const Context& ctx, const Var& x, const Tensor& offsets) const;

  /// Each head's rows of the matrix on its own columns: [tokens, heads * in] to heads * size.
  Var by_head(const Context& ctx, const Var& x, const HeadSplit& heads) const;

  /// The transpose of that: [tokens, heads * size] to heads * in.
  Var by_head_transposed(const Context& ctx, const Var& x, const HeadSplit& heads) const;
};

}  // namespace nybble
