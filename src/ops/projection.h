#pragma once

#include <span>
#include <vector>

#include "ops/matmul.h"

namespace nybble {

/// A low-rank update, scale * B A, with factors for each matrix of the weight that it adapts.
struct Lora {
  Matrix a;  ///< [rank, in]
  Matrix b;  ///< [out, rank]
  float scale = 1;
};

/// A weight and its adapter. The merged weight is never formed.
struct Projector {
  Matrix matrix;
  const Lora* lora = nullptr;  ///< optional
  bool f32 = false;            ///< the result is f32, not an activation
};

/// Which matrix of a stack each row meets. By default there is one matrix.
struct Grouping {
  Tensor offsets;  ///< as ExpertOrder's
  /// With these two of an ExpertOrder, the input has a row for each token, not for each choice.
  Tensor tokens;
  Tensor rows;
};

/// x (W + scale * B A)ᵀ for each projector.
std::vector<Var> project(const Context& ctx, const Var& x, std::span<const Projector> projectors,
                         const Grouping& grouping = {});

/// swiglu of the two projections, which are stored only if a gradient needs them.
Var project_gated(const Context& ctx, const Var& x, const Projector& gate, const Projector& up,
                  const Grouping& grouping = {});

}  // namespace nybble
