#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/scoring.h"
#include "train/adamw.h"

namespace nybble {

struct TrainerOptions {
  AdamWOptions optimizer;
  int64_t batch_tokens = 4096;   ///< in one micro-batch
  bool recompute = true;         ///< keep only each layer's input, and run the layer again
  bool skip_non_finite = false;  ///< in place of failing: see `update`
};

/// What every objective shares: the parameters being trained, their gradients and the optimizer.
class Trainer {
 public:
  /// Trains `adapter`, or if that is null the trainable model itself. Both must outlive it.
  Trainer(Model& model, Adapter* adapter, const TrainerOptions& options = {});
  /// Trains `parameters`, which the model or the optional adapter computes with.
  Trainer(const Model& model, const Adapter* adapter, Parameters& parameters,
          const TrainerOptions& options = {});

  /// Zeroes the gradients, and returns a tape that adds to them.
  Tape start_gradients();

  /// Sets the gradients to those of the loss whose derivatives `loss` writes.
  /// Only with `entropy_gradients` may it write any by the entropies.
  void compute_gradients(std::span<const Example> examples, float temperature,
                         const ScoreCallback& loss, bool entropy_gradients = false);

  /// The same, but adds to those that were computed since the last update.
  void add_gradients(std::span<const Example> examples, float temperature,
                     const ScoreCallback& loss, bool entropy_gradients = false);

  /// Takes an optimizer step, and returns the gradient's norm. If that is not finite, nothing
  /// changes, and it fails or skips the step.
  double update(float learning_rate);
  /// Where the last update's NaN or infinity arose; empty if the step was taken.
  const std::string& fault() const { return fault_; }

  /// How the policy being trained scores examples.
  ScoringOptions scoring(float temperature = 1) const {
    return {.adapter = adapter_, .temperature = temperature, .batch_tokens = options_.batch_tokens};
  }

  const Model& model() const { return *model_; }
  const Parameters& parameters() const { return *parameters_; }
  /// On several ranks, only this one's parts of them until `update`.
  const ParameterGradients& gradients() const { return gradients_; }
  /// The same by name, as one rank would have them. Every rank calls it, and rank 0 gets them.
  std::map<std::string, std::vector<float>> whole_gradients() const;
  AdamW& optimizer() { return optimizer_; }

 private:
  const Model* model_;
  const Adapter* adapter_;
  TrainerOptions options_;
  Parameters* parameters_;
  ParameterGradients gradients_;
  AdamW optimizer_;
  bool pending_ = false;  ///< the gradients hold sums that no update has used
  std::string forward_fault_;
  std::string fault_;
};

}  // namespace nybble
