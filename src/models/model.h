#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "backend/devices.h"
#include "models/config.h"
#include "models/memory.h"
#include "models/pipeline.h"
#include "nn/adapters.h"
#include "nn/batch.h"
#include "nn/vocabulary.h"
#include "nn/weights.h"

namespace nybble {

struct ModelOptions {
  DeviceOptions device;
  /// Replaces the config's rms_norm_eps in MLA's two latent norms, where transformers uses 1e-6.
  std::optional<float> latent_norm_epsilon;
  bool trainable = false;            ///< makes every weight a parameter; none may be quantized
  std::shared_ptr<Backend> backend;  ///< optional: another model's, in place of opening `device`
  /// Optional, in place of load_within.
  std::function<std::unique_ptr<WeightStore>(Backend&, const Checkpoint&, const TensorTable&)>
      load_weights;
  MemoryOptions memory;
  Communicator ranks;  ///< that divide the model; their back end takes the place of `device`
  Layout layout;
  int stages = 1;  ///< of a pipeline, each with an equal run of the ranks under `layout`
};

/// A decoder and the one copy of its weights, for sampling, scoring and training alike.
///
/// On several ranks, all of them run each layer equally often. Those of one replica give the same
/// batch and get the same final states and logits, but between layers each has only a run of the
/// rows. Other replicas give other batches, which may be empty.
class Model {
 public:
  explicit Model(const std::filesystem::path& folder, const ModelOptions& options = {});

  /// A frozen model with no files: `weights` holds the shard's part of the config's tensor table.
  Model(ModelConfig config, std::shared_ptr<Backend> backend, DType activations,
        std::unique_ptr<WeightStore> weights, const MemoryOptions& memory = {}, Shard shard = {});

  /// The normalized final states of the batch's output rows. With a tape, the model, the adapter
  /// and the batch must last until its backward pass has run; and a model that sweeps is trained
  /// through run_packs, not by this.
  Var forward(const Context& ctx, const Batch& batch, const Adapters& adapters) const;

  /// f32 logits from final states. Mixed adapters must be those of these rows.
  Var logits(const Context& ctx, const Var& hidden, const Adapters& adapters) const;

  // `forward` in pieces, with its bits, for callers that take all their data through one layer
  // before the next.

  Var embed(const Context& ctx, const Batch& batch) const;
  /// `selection` is the indexer's, which the caller carries from each layer to the next. The last
  /// layer gives only the batch's output rows.
  Var layer(const Context& ctx, const Batch& batch, size_t index, const Var& input,
            Tensor& selection, const Adapters& adapters = {}) const;
  Var final_norm(const Context& ctx, const Var& hidden) const;

  /// Whether `logits` may involve a parameter.
  bool may_train_head(const Adapter* adapter) const { return may_train(config_.layers, adapter); }

  /// Fails unless the model can take `tokens` as one sequence. `what` names it in the message.
  void check_sequence(std::span<const Token> tokens, const std::string& what) const;

  /// Fails unless they were made for this model.
  void check_adapters(const Adapters& adapters) const;

  /// Backend::repeatable, for a pass that runs this model.
  Backend::Pass repeatable(Backend::Pass pass) const;

  /// Writes a trainable model's weights, in bf16.
  void save(const std::filesystem::path& folder) const;

  const ModelConfig& config() const { return config_; }
  /// All of them. The shard's are those of this rank's stage.
  const Communicator& ranks() const { return pipeline_.everyone(); }
  const Pipeline& pipeline() const { return pipeline_; }
  const Shard& shard() const { return shard_; }
  Backend& backend() const { return *backend_; }
  Context context(Tape* tape = nullptr) const { return {backend_.get(), activations_, tape}; }
  AdapterBase adapter_base() const {
    return {backend_, activations_, table_, checkpoint_, memory_.offload, shard_.ranks};
  }
  CacheWidths cache_widths() const;
  const WeightStore& weights() const { return *weights_; }
  int64_t weight_bytes() const { return weights_->bytes(); }
  const MemoryUse& memory() const { return memory_; }

  /// Empty unless the model is trainable.
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }

 private:
  Var through_stages(const Context& ctx, const Batch& batch, const Adapters& adapters) const;
  Var run_layer(const Context& ctx, const Batch& batch, size_t index, const Var& input,
                Tensor& selection, const Adapters& adapters, const Tensor& angles) const;
  bool may_train(size_t block, const Adapters& adapters) const;
  bool owns_indexer(size_t layer) const {
    return config_.indexer && config_.indexer->owners[layer];
  }
  Tensor angles_of(const Context& ctx, const Batch& batch) const;

  ModelConfig config_;
  Pipeline pipeline_;
  Shard shard_;
  ModelConfig held_config_;
  std::shared_ptr<const TensorTable> table_;
  std::shared_ptr<const TensorTable> stage_table_ = table_;  ///< whose weights it holds
  std::shared_ptr<const Checkpoint> checkpoint_;
  DType activations_;
  std::shared_ptr<Backend> backend_;
  Parameters parameters_;
  std::unique_ptr<WeightStore> weights_;
  Tensor frequencies_;
  MemoryUse memory_;
  Vocabulary vocabulary_{*backend_, shard_, table_->blocks.back().tensors.front()};
};

}  // namespace nybble
