#pragma once

#include <memory>
#include <span>

#include "models/prediction_layer.h"

namespace nybble {

/// Guesses each sequence's next tokens with the model's prediction layer, one after another. It
/// neither reads from the host nor writes from it, so a back end may replay its kernels.
class Drafter {
 public:
  /// Loads the layer, or fails saying why not. The model must outlive it.
  explicit Drafter(const Model& model) : layer_(model) {}

  /// `weights` holds the config's `prediction_table`.
  Drafter(const Model& model, std::unique_ptr<WeightStore> weights)
      : layer_(model, std::move(weights)) {}

  /// Of the cache that its batches point to, whose pages are numbered as the trunk's.
  CacheWidths cache_widths() const { return layer_.cache_widths(); }
  int64_t weight_bytes() const { return layer_.weight_bytes(); }

  /// Stores the keys of `first`, and drafts from each of its n output rows: i32 [steps, n].
  ///
  /// `first` has the rows and positions of the trunk's final states `hidden`, and the tokens that
  /// follow them. Each of `later` is one more step: n segments of one token, at the next positions,
  /// for which the drafts stand in. Drafts are greedy, unless `draws` says for each
  /// step how the trunk will draw there; with the same uniforms, similar distributions agree.
  Tensor propose(const Context& ctx, const Batch& first, const Tensor& hidden,
                 std::span<const Batch> later, std::span<const Sampling> draws = {}) const;

 private:
  PredictionLayer layer_;
};

}  // namespace nybble
