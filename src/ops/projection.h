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

/// One layer's factors in a batch whose rows have different adapters. No gradient flows through it.
struct LoraMix {
  std::vector<const Lora*> loras;  ///< by owner; null where an adapter leaves this layer alone
  Tensor owners;                   ///< i32: each token's place in `loras`, or -1

  /// Calls visit(lora, owner) for each that is present.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (int32_t owner = 0; owner < std::ssize(loras); ++owner) {
      if (loras[owner] != nullptr) {
        visit(*loras[owner], owner);
      }
    }
  }
};

/// A weight and its adapter. The merged weight is never formed.
struct Projector {
  Matrix matrix;
  const Lora* lora = nullptr;  ///< optional
  bool f32 = false;            ///< the result is f32, not an activation
  LoraMix mix;                 ///< in place of `lora`
  float scale = 1;             ///< multiplies the weight and the adapter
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
