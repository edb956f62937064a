#pragma once

#include "autograd/tape.h"

namespace nybble {

/// Causal attention, as `attention` describes it but for its queries, keys and values. In latent
/// attention `values` is empty.
Var attend(const Context& ctx, const Var& queries, const Var& keys, const Var& values,
           Attention attention);

/// Each query's `top_k` best keys, for Attention::selection.
Tensor select_keys(const Context& ctx, const Indexing& indexing, int64_t top_k);

}  // namespace nybble
