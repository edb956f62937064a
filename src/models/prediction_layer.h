#pragma once

#include <memory>

#include "models/model.h"

namespace nybble {

/// Whether the config declares a prediction layer and the checkpoint holds it. Many checkpoints
/// keep the declaration and drop the tensors.
bool has_prediction_layer(const ModelConfig& config, const Checkpoint& checkpoint);

/// The tensors of the model's prediction layer, from the index's files or from any beside them.
/// Null if there is no such layer; one with a missing or stray tensor is an error.
std::unique_ptr<Checkpoint> open_prediction_layer(const Model& model);

/// A multi-token prediction (MTP) layer: from the trunk's final state at position t and the token
/// at t + 1, a state from which the trunk's head predicts the token at t + 2. That state can take
/// the trunk's place for one more step.
class PredictionLayer {
 public:
  /// Loads it from the model's folder, or fails saying why not. The model must outlive it.
  explicit PredictionLayer(const Model& model);

  /// `weights` holds the config's `prediction_table`.
  PredictionLayer(const Model& model, std::unique_ptr<WeightStore> weights);

  /// The normalized states of the batch's output rows. The batch has the positions of `states`, and
  /// the tokens that follow them. Caches and observers know it as the layer after the trunk's last.
  Var forward(const Context& ctx, const Batch& batch, const Var& states) const;

  /// The same with the `positions` to rotate by, which need not be those that keys are visible up
  /// to. An indexer fills an absent `selection`, unless every key is to be attended to.
  Var forward(const Context& ctx, const Batch& batch, const Var& states, const Tensor& positions,
              Tensor& selection) const;

  /// Of a cache for this layer alone.
  CacheWidths cache_widths() const;
  int64_t weight_bytes() const { return weights_->bytes(); }
  const Model& model() const { return *model_; }

 private:
  const Model* model_;
  ModelConfig config_;  ///< with this layer as the last, and this rank's heads
  std::unique_ptr<WeightStore> weights_;
  Tensor frequencies_;
};

}  // namespace nybble
