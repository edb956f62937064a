#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "engine/request.h"
#include "nn/parcel.h"

namespace nybble {

/// How often each token has been generated. The repetition penalty applies to those at zero too.
using TokenCounts = std::unordered_map<Token, int32_t>;

/// A request for one token. By default it is the likeliest.
struct Draw {
  const SamplingOptions* options = nullptr;
  int64_t position = 0;                 ///< the token's
  const TokenCounts* counts = nullptr;  ///< needed if the options penalize
  std::span<const Token> drafts;        ///< these count as generated too
  std::span<const Token> banned;        ///< ignored if `mask` allows no other
  std::span<const int32_t> mask;        ///< empty, or from whole_mask
};

/// A mask of allowed tokens, cut or padded to the vocabulary. Fails if it allows none.
std::vector<int32_t> whole_mask(std::span<const int32_t> mask, int64_t vocabulary);

/// Puts the draws' temperatures, filters and random numbers in `parcel`, for `sampling`.
void add_sampling(Parcel& parcel, Sampling& sampling, std::span<const Draw> draws);

/// Queues a draw from each row of f32 logits, which it leaves as they are. The repetition penalty
/// applies first, then the other penalties and the bias, the mask, temperature and the filters.
void draw_tokens(Backend& backend, const Tensor& logits, std::span<const Draw> draws,
                 const Tensor& tokens);

}  // namespace nybble
