#pragma once

// Group relative policy optimization. For N episodes, of which the i-th has T_i sampled tokens:
//
//   loss = (1/N) Σ_i (1/T_i) Σ_t [ -min(r A_i, clip(r) A_i) + kl * k - entropy * H ]
//
// A_i is the episode's reward less its group's mean, over the group's standard deviation. r is the
// token's probability over the one that the sampler reported, k = exp(q - p) - (q - p) - 1 with q
// the reference's log-probability, and H the entropy of the token's distribution.

#include "engine/engine.h"
#include "train/trainer.h"

namespace nybble {

struct Turn {
  std::vector<Token> prompt;
  Completion completion;
};

struct Episode {
  std::vector<Turn> turns;
  double reward = 0;
};

/// Episodes that began from the same prompt.
using Group = std::vector<Episode>;

struct GrpoOptions {
  float temperature = 1;  ///< the rollouts'
  float clip = 0.2F;
  float kl = 0;
  float entropy = 0;
  const Adapter* reference = nullptr;  ///< the KL term's policy; null: the base model
};

struct GrpoMetrics {
  double loss = 0;
  int64_t tokens = 0;  ///< sampled
  double gradient_norm = 0;
  double reward = 0;        ///< the episodes' mean
  double logprob_gap = 0;   ///< the largest difference between the sampler and the trainer
  double entropy = 0;       ///< averaged as in the loss
  double kl = 0;            ///< likewise; zero when the term is off
  int64_t flat_groups = 0;  ///< those whose rewards are all equal, and so teach nothing
};

/// Leaves the loss's gradients in the trainer, and updates nothing.
GrpoMetrics grpo_gradients(Trainer& trainer, std::span<const Group> groups,
                           const GrpoOptions& options);

GrpoMetrics grpo_step(Trainer& trainer, std::span<const Group> groups, float learning_rate,
                      const GrpoOptions& options);

}  // namespace nybble
