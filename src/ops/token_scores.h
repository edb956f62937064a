#pragma once

#include "autograd/tape.h"

namespace nybble {

/// The output head fused with the softmax, a few rows at a time in both directions, so that the
/// logits of a whole batch never exist.
struct FusedHead {
  VarFunction logits;  ///< from hidden states to f32 logits; owns what it captures
  int64_t vocabulary = 0;
  Tensor tokens;        ///< i32, one for each hidden state
  Tensor temperatures;  ///< f32, likewise
  /// A promise that `logits` holds no trained parameter and that the entropies get no gradient.
  /// The backward pass then needs no logits: the forward pass leaves it one direction a row.
  bool only_logprob_gradients = false;
};

/// In whole tiles. Their logits take about 256 MiB; or, with their gradients, as much as a bf16
/// head does, so that a wide head is not read again for every few rows.
int64_t rows_scored_at_once(int64_t vocabulary, int64_t hidden);

/// f32 [2, rows]: the tokens' log-probabilities, then the distributions' entropies.
Var score_hidden(const Context& ctx, const Var& hidden, const FusedHead& head);

}  // namespace nybble
