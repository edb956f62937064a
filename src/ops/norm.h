#pragma once

#include "autograd/tape.h"

namespace nybble {

/// Normalizes each run of `gain.size()` columns: a whole row, or each head of it.
Var rms_norm(const Context& ctx, const Var& x, const Tensor& gain, float epsilon);

struct NormedSum {
  Var sum;
  Var normed;
};

/// a + b, and rms_norm of its whole rows, in one pass.
NormedSum add_rms_norm(const Context& ctx, const Var& a, const Var& b, const Tensor& gain,
                       float epsilon);

/// Only the indexer uses it, and no gradient reaches the indexer.
Tensor layer_norm(const Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias,
                  float epsilon);

}  // namespace nybble
