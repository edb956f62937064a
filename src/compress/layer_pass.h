#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "compress/saved_states.h"
#include "models/model.h"
#include "nn/observer.h"

namespace nybble {

struct LayerPassOptions {
  /// The weights are streamed, unless `load_weights` says otherwise. A pass holds whole layers, so
  /// its `ranks` matter only to a PassTeam.
  ModelOptions model;
  /// The states wait in its folder `states`, and a later pass with the same tokens and `job` goes
  /// on from them. If it is empty they wait in a temporary folder.
  std::filesystem::path work;
  std::string job;  ///< whatever else must be the same, the checkpoint's identity above all
  int64_t batch_tokens = 4096;  ///< packed into one batch; a longer sequence has one to itself
  /// Told after each batch the tokens times layers that are done, and their total. It may throw to
  /// cancel.
  std::function<void(int64_t done, int64_t total)> on_progress;
  std::function<void()> summon;  ///< optional: makes the other ranks call assist_pass
};

/// Some of a pass's sequences, on the device.
struct PassBatch {
  std::span<const std::vector<Token>> sequences;
  Batch batch;
  Tensor hidden;     ///< the next layer's input, or at the end the final norm's
  Tensor selection;  ///< present if the next layer shares it
};

/// Takes all of its sequences through one layer before the next, with the bits of Model::forward.
/// It holds one layer's weights and one batch's states, so its memory grows with neither the
/// layers nor the data.
class LayerPass {
 public:
  LayerPass(const std::filesystem::path& folder, std::vector<std::vector<Token>> sequences,
            LayerPassOptions options);

  const Model& model() const { return model_; }

  /// The next layer to run: at first zero, or where an interrupted pass had come to.
  size_t layer() const { return states_.layer(); }
  bool finished() const { return std::cmp_equal(layer(), model_.config().layers); }

  /// Runs that layer on every batch. `observer` may be null.
  void run(Observer* observer);

  /// Moves on to the results of `run`. Save what was observed first: a later pass starts from here.
  void commit();

  /// Runs and commits, unobserved, until `layer` is next. For an earlier one it starts over.
  void advance_to(size_t layer);

  /// Deletes the states.
  void discard();

  /// The most that its states take: a layer's inputs stay until its outputs are whole.
  int64_t disk_bytes() const { return 2 * state_bytes(); }

  size_t batch_count() const { return batches_.size(); }
  PassBatch load(size_t batch);
  void for_each_batch(const std::function<void(const PassBatch&)>& visit);

 private:
  Batch pack(size_t batch) const;
  void embed();
  int64_t state_bytes() const;

  std::vector<std::vector<Token>> sequences_;
  LayerPassOptions options_;
  Model model_;
  std::vector<std::span<const std::vector<Token>>> batches_;
  int64_t tokens_ = 0;
  SavedStates states_;
  bool has_run_ = false;
};

/// A short text that differs for different tokens.
std::string digest_of(std::span<const std::vector<Token>> sequences);

}  // namespace nybble
