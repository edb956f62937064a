#pragma once

#include "autograd/tape.h"

namespace nybble {

/// The log-probability of each row's token. The sampler and the trainer both come through here.
TokenScores score_logits(const Context& ctx, const ScoredLogits& input);

/// The output head fused with the softmax, a few rows at a time in both directions, so that the
/// logits of a whole batch never exist.
struct FusedHead {
  VarFunction logits;  ///< from hidden states to f32 logits; owns what it captures
  int64_t vocabulary = 0;
  Tensor tokens;        ///< i32, one for each hidden state
  Tensor temperatures;  ///< f32, likewise
};

/// f32 [2, rows]: the tokens' log-probabilities, then the distributions' entropies.
Var score_hidden(const Context& ctx, const Var& hidden, const FusedHead& head);

}  // namespace nybble
