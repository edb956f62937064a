#pragma once

// The one loss behind GRPO and its relatives. For a sampled token of episode i, with p its
// log-probability now, o before the batch's first update, s in the sampler and q in the reference:
//
//   loss = Σ weight_i [ w c + kl (exp(q - p) - (q - p) - 1) - entropy H ]
//   c    = -min(r A_i, clip(r) A_i), with r = exp(p - o)
//
// A_i is the episode's advantage, w corrects for exp(o - s), and H is the token's entropy.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace nybble {

/// What weight_i is, for N episodes of T_i sampled tokens.
enum class Averaging : uint8_t {
  episodes,  ///< 1 / (N T_i)
  tokens,    ///< 1 / Σ T_i
  constant,  ///< 1 / (N max_tokens)
};

/// What becomes of a w outside its bounds.
enum class Correction : uint8_t {
  none,      ///< w is always 1
  truncate,  ///< the nearer bound
  mask,      ///< zero
};

/// A term of one token's loss, and its derivative by the token's log-probability.
struct LossTerm {
  double value = 0;
  double slope = 0;
  bool clipped = false;
};

struct PolicyLoss {
  bool scale_advantages = true;  ///< divide them by the group's standard deviation
  Averaging averaging = Averaging::episodes;
  int64_t max_tokens = 0;      ///< the limit on an episode's sampled tokens, for `constant`
  bool episode_ratio = false;  ///< r = exp(the episode's mean of p - o), as in GSPO-token
  bool clip_weight = false;    ///< c = -clip(r) A p, with no gradient through r
  double clip_low = 0.2;       ///< r is clipped to [1 - clip_low, 1 + clip_high]
  double clip_high = 0.2;
  bool mask_truncated = false;  ///< truncated episodes count in advantages, but are not trained
  double kl = 0;
  double entropy = 0;
  Correction correction = Correction::truncate;
  double correction_low = 0;
  double correction_high = 2;

  /// The published settings of "grpo", "dapo", "dr-grpo", "gspo" or "cispo".
  static PolicyLoss named(std::string_view algorithm);

  /// Fails, naming the setting, if one is out of range.
  void check() const;

  /// Of one group's episodes. Equal rewards give exact zeros.
  std::vector<double> advantages(std::span<const double> rewards) const;
  /// c, and its derivative by the logarithm of r.
  LossTerm policy_term(double log_ratio, double logprob, double advantage) const;
  /// w, from o - s.
  double correction_for(double gap) const;
  static LossTerm divergence_term(double logprob, double reference);
};

}  // namespace nybble
