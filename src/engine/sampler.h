#pragma once

#include <span>
#include <vector>

#include "nn/batch.h"

namespace nybble {

struct SamplingOptions {
  float temperature = 1;  ///< zero: always the likeliest token
  int64_t top_k = 0;      ///< zero: no limit
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  ///< on the tokens of the prompt and the output, as in transformers
  uint64_t seed = 0;             ///< with a token's position, decides its draw

  /// Fails, naming the option, if one is out of range.
  void check() const;
};

/// A request for the token that follows `context`.
struct Draw {
  const SamplingOptions* options = nullptr;
  std::span<const Token> context;
};

struct Drawn {
  std::vector<Token> tokens;
  /// After temperature (or at 1, if that is zero), and before any penalty or filter: the figure
  /// that the trainer computes.
  std::vector<float> logprobs;
};

/// Draws one token from each row of f32 logits.
Drawn sample(const Context& ctx, const Tensor& logits, std::span<const Draw> draws);

}  // namespace nybble
