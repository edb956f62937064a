#pragma once

#include "autograd/tape.h"

namespace nybble {

struct Routing {
  Var gates;  ///< f32 [tokens, top_k]
  ExpertOrder order;
  Tensor experts;  ///< i32 [tokens, top_k]
};

/// Chooses experts from f32 logits [tokens, experts]. The optional bias affects only the choice.
Routing route(const Context& ctx, const Var& logits, const Tensor& bias, const RouterRule& rule);

/// Each token's sum of its rows, weighted by their gates, plus `shared`, which may be empty, plus
/// `residual`.
Var combine(const Context& ctx, const Var& rows, const Routing& routing, const Var& shared,
            const Var& residual);

}  // namespace nybble
