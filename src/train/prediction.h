#pragma once

// Training a multi-token prediction layer on a frozen trunk.

#include <span>
#include <vector>

#include "models/prediction_layer.h"
#include "train/sft.h"

namespace nybble {

struct PredictionOptions {
  const Adapter* adapter = nullptr;  ///< on the trunk
  /// The steps of a chain. Each takes the states of the one before, and predicts one token further.
  int64_t depth = 1;
  int64_t batch_tokens = 4096;  ///< packed into one pass
};

/// For each step of the chain, the log-probabilities of all examples' targets, end to end. Step k,
/// from 1 up, has none for a target at position k or less.
std::vector<std::vector<float>> score_predictions(const PredictionLayer& layer,
                                                  std::span<const Example> examples,
                                                  const PredictionOptions& options);

/// The loss is the mean of -log p over every step's targets.
class PredictionTrainer {
 public:
  /// Starts from the checkpoint's prediction layer if it has one, and else from random weights.
  /// The model and the adapter must outlive it.
  PredictionTrainer(const Model& model, const PredictionOptions& options,
                    const AdamWOptions& optimizer = {}, uint64_t seed = 0);
  PredictionTrainer(const PredictionTrainer&) = delete;
  PredictionTrainer& operator=(const PredictionTrainer&) = delete;

  /// Leaves the loss's gradients in the trainer, and updates nothing.
  SftMetrics compute_gradients(std::span<const Example> examples);
  SftMetrics step(std::span<const Example> examples, float learning_rate);

  const PredictionLayer& layer() const { return layer_; }
  /// Under the names of the checkpoint's tensors.
  const Parameters& parameters() const { return parameters_; }
  const ParameterGradients& gradients() const { return gradients_; }

 private:
  PredictionOptions options_;
  Parameters parameters_;
  PredictionLayer layer_;
  ParameterGradients gradients_;
  AdamW optimizer_;
};

}  // namespace nybble
