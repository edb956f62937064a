#pragma once

#include "autograd/tape.h"

namespace nybble {

/// The table that `rope` reads: each token's cosines, then its sines.
Tensor rope_angles(const Context& ctx, const Tensor& positions, const Tensor& frequencies,
                   float magnitude);

/// Rotary position embedding of x [tokens, heads * head_dim].
Var rope(const Context& ctx, const Var& x, const Tensor& angles, const Rotation& rotation);

}  // namespace nybble
