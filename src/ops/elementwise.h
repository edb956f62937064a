#pragma once

#include "autograd/tape.h"

namespace nybble {

Var add(const Context& ctx, const Var& a, const Var& b);

/// The same, where a fused kernel has already made the value `y`.
Var add_result(const Context& ctx, const Var& a, const Var& b, const Tensor& y);

/// Adds the f32 row `bias` to every row.
Var add_bias(const Context& ctx, const Var& x, const Tensor& bias);

/// silu(gate) * up.
Var swiglu(const Context& ctx, const Var& gate, const Var& up);

/// The same, where a fused kernel has already made the value `y`.
Var swiglu_result(const Context& ctx, const Var& gate, const Var& up, const Tensor& y);

}  // namespace nybble
