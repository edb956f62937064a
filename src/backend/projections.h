#pragma once

// The argument of Backend::project.

#include <cstdint>
#include <vector>

#include "core/tensor.h"

namespace nybble {

class Weight;

/// scale * x Wᵀ, or scale * x W if the projections are transposed.
struct Term {
  Tensor x;
  const Weight* weight = nullptr;
  float scale = 1;
  Tensor rows;  ///< optional, i32: the input's row i is x[rows[i]]

  int64_t row_count() const { return rows ? rows.size() : x.rows(); }
};

constexpr size_t kMostTerms = 8;

/// y = the sum of the terms. A back end may round to y's type after each one. Among kMostTerms or
/// fewer, a later term of scale 1 changes no value in the rows where its input is zero.
struct Sum {
  std::vector<Term> terms;
  Tensor y;  ///< f32 or an activation
};

/// Products that a back end may do in one pass: a weight with its adapter, several weights that
/// read the same rows, or the two halves of a gated MLP. A sum has the same bits in any company.
struct Projections {
  std::vector<Sum> sums;
  bool transposed = false;
  bool accumulate = false;
  Tensor expert_offsets;  ///< optional, as in Product
  /// Optional: receives swiglu of the two sums, rounded as activations. Their y may then be absent.
  Tensor gated;
};

}  // namespace nybble
