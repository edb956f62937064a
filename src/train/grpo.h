#pragma once

// Training a policy on groups of rewarded episodes, by the loss of policy_loss.h.

#include "train/episode.h"
#include "train/policy_loss.h"
#include "train/trainer.h"

namespace nybble {

struct GrpoOptions {
  float temperature = 1;  ///< the rollouts'
  PolicyLoss loss;
  const Adapter* reference = nullptr;  ///< the KL term's policy; null: the base model
};

struct GrpoMetrics {
  double loss = 0;
  int64_t tokens = 0;  ///< sampled, in the episodes that are trained
  double gradient_norm = 0;
  double reward = 0;        ///< the episodes' mean
  double logprob_gap = 0;   ///< the largest |o - s|
  double entropy = 0;       ///< the tokens' mean, weighted as in the loss
  double kl = 0;            ///< likewise; zero when the term is off
  double clipped = 0;       ///< the fraction of tokens whose ratio was clipped
  double corrected = 0;     ///< and of those whose importance weight was out of bounds
  int64_t flat_groups = 0;  ///< those whose rewards are all equal, and so teach nothing
  /// Each term's part in the gradient by the logits, by L1 norm; the entropy's is taken at its
  /// upper bound. Values would not do, since the policy term's is about zero however hard it pulls.
  double policy_share = 0;
  double kl_share = 0;
  double entropy_share = 0;
};

/// Groups of episodes, for one update or for several.
class PolicyBatch {
 public:
  /// The trainer must outlive it. The reference is used here, and not again.
  PolicyBatch(Trainer& trainer, std::span<const Group> groups, const GrpoOptions& options);

  /// Records the policy that ratios are taken against. Otherwise that is the one of the first
  /// `gradients`, whose ratios are exactly 1. It is for a batch that waits while others are
  /// trained.
  void remember_policy();

  /// Leaves the loss's gradients in the trainer, and updates nothing.
  GrpoMetrics gradients();
  GrpoMetrics step(float learning_rate);

 private:
  struct Member {
    double weight = 0;
    double advantage = 0;
    int64_t tokens = 0;
    size_t sequences = 0;
    double log_ratio = 0;  ///< of the whole episode
  };

  /// A trajectory, which is run once for all the episodes that hold it.
  struct Sequence {
    std::vector<float> sampled;
    std::vector<size_t> members;
    std::vector<float> old;
    std::vector<float> reference;
  };

  void add_episodes(std::span<const Group> groups);
  void weigh_members();
  bool has_gradient(const Sequence& sequence) const;
  std::vector<std::vector<float>> logprobs_under(const Adapter* adapter) const;
  double summed_log_ratio(size_t sequence, std::span<const float> logprobs) const;
  void measure_split_episodes();
  void add_terms(size_t index, TargetScores scores, TargetGradients gradients,
                 GrpoMetrics& metrics);

  Trainer* trainer_;
  GrpoOptions options_;
  GrpoMetrics counts_;
  std::vector<Member> members_;
  std::vector<Example> examples_;  ///< the sequences', with those that have a gradient first
  std::vector<Sequence> sequences_;
  size_t with_gradient_ = 0;
};

/// One update on one batch.
GrpoMetrics grpo_step(Trainer& trainer, std::span<const Group> groups, float learning_rate,
                      const GrpoOptions& options);

}  // namespace nybble
