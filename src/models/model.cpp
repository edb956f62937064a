#include "models/model.h"

#include <algorithm>
#include <utility>

#include "comm/joint_work.h"
#include "models/decoder_layer.h"
#include "models/family.h"
#include "models/inventory.h"
#include "models/random_checkpoint.h"
#include "models/sharding.h"
#include "nn/streamed_weights.h"
#include "ops/collectives.h"
#include "ops/norm.h"
#include "ops/rope.h"

namespace nybble {
namespace {

constexpr const char* kOnlyInference = "pipeline stages are for serving: leave out --pp-size";

std::shared_ptr<Backend> backend_for(const ModelOptions& options) {
  const std::shared_ptr<Backend> theirs = options.ranks.backend();
  require(!theirs || !options.backend || theirs == options.backend,
          "a model must be on the back end of its ranks");
  if (theirs || options.backend) {
    return theirs ? theirs : options.backend;
  }
  return open_backend(options.device);
}

/// Ranks' shares differ, so the advice must be that of the largest.
void check_bound_on_ranks(const Communicator& ranks, Backend& backend, const Checkpoint& checkpoint,
                          const TensorTable& table, std::optional<int64_t> bound) {
  if (ranks.size() == 1) {
    return;
  }
  int64_t lacking = 0;
  if (bound) {
    const WeightSurvey survey(backend.link(), table, CheckpointSource(backend, checkpoint));
    lacking = survey.sizes.least() > *bound ? survey.sizes.least() : 0;
  }
  const int64_t least = std::ranges::max(ranks.all_gather_values(std::vector{lacking}));
  check_weight_memory(bound.value_or(0), least);
}

}  // namespace

Model::Model(const std::filesystem::path& folder, const ModelOptions& options)
    : config_(read_model_config(folder)),
      pipeline_(config_, options.ranks, options.stages),
      shard_(pipeline_.stage(), fit_layout(config_, options.layout, pipeline_.stage().size())),
      table_(std::make_shared<TensorTable>(placed(tensor_table(config_), shard_))),
      checkpoint_(std::make_shared<Checkpoint>(
          folder, options.device.activations == DType::f32 ? Encoding::f32 : Encoding::bf16)),
      activations_(options.device.activations),
      backend_(backend_for(options)),
      parameters_(activations_, options.trainable) {
  if (config_.latent && options.latent_norm_epsilon) {
    require(*options.latent_norm_epsilon > 0, "the latent norms' epsilon must be positive, not ",
            *options.latent_norm_epsilon);
    config_.latent->norm_epsilon = *options.latent_norm_epsilon;
  }
  held_config_ = held_config(config_, shard_.layout);
  check_inventory(*checkpoint_, *table_);
  if (pipeline_.stages() > 1) {
    require(!options.trainable, kOnlyInference);
    stage_table_ = std::make_shared<TensorTable>(pipeline_.held(*table_));
  }
  const WeightLimits limits = among(ranks(), options.memory.weights);
  check_bound_on_ranks(ranks(), *backend_, *checkpoint_, *stage_table_, limits.device);
  JointWork loading(ranks());  // each rank reads other bytes, so one may fail alone
  loading.attempt([&] {
    if (options.load_weights) {
      weights_ = options.load_weights(*backend_, *checkpoint_, *stage_table_);
    } else if (options.trainable) {
      weights_ = load_resident(*backend_, *checkpoint_, *table_, &parameters_);
    } else {
      weights_ = load_within(*backend_, *checkpoint_, *stage_table_, limits);
    }
  });
  loading.finish();
  memory_ = choose_memory_use(options.memory, config_, context(), weights_->streams(), ranks());
  require(
      !options.trainable ||
          !(options.memory.weights.device || memory_.sweeps() || memory_.offload.optimizer),
      "a model that is trained in full stays on the device: drop --weight-memory and --offload");
  frequencies_ = backend_->upload(config_.rope.frequencies);
}

Model::Model(ModelConfig config, std::shared_ptr<Backend> backend, DType activations,
             std::unique_ptr<WeightStore> weights, const MemoryOptions& memory, Shard shard)
    : config_(std::move(config)),
      pipeline_(config_, shard.ranks, 1),
      shard_(std::move(shard)),
      held_config_(held_config(config_, shard_.layout)),
      table_(std::make_shared<TensorTable>(placed(tensor_table(config_), shard_))),
      activations_(activations),
      backend_(std::move(backend)),
      parameters_(activations_, false),
      weights_(std::move(weights)),
      frequencies_(backend_->upload(config_.rope.frequencies)),
      memory_(choose_memory_use(memory, config_, context(), weights_->streams())) {}

Var Model::forward(const Context& ctx, const Batch& batch, const Adapters& adapters) const {
  check_adapters(adapters);
  require(ctx.tape == nullptr || !memory_.sweeps(), "a model that sweeps is trained by run_packs");
  if (pipeline_.stages() > 1) {
    return through_stages(ctx, batch, adapters);
  }
  const size_t layers = config_.layers;
  const Tensor angles = angles_of(ctx, batch);

  Var hidden = embed(ctx, batch);
  auto selection = std::make_shared<Tensor>();  // recomputation finds it already made
  for (size_t index = 0; index < layers; ++index) {
    if (owns_indexer(index)) {
      selection = std::make_shared<Tensor>();
    }
    const auto run = [this, &batch, adapters, angles, index, selection](const Context& ctx,
                                                                        const Var& input) {
      const Layer layer{
          ctx, held_config_, shard_, batch, angles, index, Modules(*weights_, adapters, index)};
      return decoder_layer(layer, input, *selection);
    };
    // A layer below all that is trained saves nothing, and the last one's turn comes at once.
    const bool recomputed = (hidden.gradient || may_train(index, adapters)) && index + 1 < layers;
    hidden = recomputed ? checkpoint(ctx, run, hidden) : run(ctx, hidden);
  }
  return final_norm(ctx, hidden);
}

Var Model::through_stages(const Context& ctx, const Batch& batch, const Adapters& adapters) const {
  require(ctx.tape == nullptr, kOnlyInference);
  const int64_t tokens = batch.tokens.size();
  const Shape own = {RowShares(shard_.tensor, tokens).own().count, config_.hidden};
  const Tensor angles = angles_of(ctx, batch);
  Var hidden = pipeline_.first() ? embed(ctx, batch) : Var{pipeline_.receive(activations_, own)};
  Tensor selection;
  for (int64_t index = pipeline_.layers().begin; index < pipeline_.layers().end(); ++index) {
    hidden = run_layer(ctx, batch, index, hidden, selection, adapters, angles);
  }
  const Shape wanted = {batch.outputs ? batch.outputs.size() : tokens, config_.hidden};
  return final_norm(ctx, {pipeline_.finish(hidden.value, wanted)});
}

Var Model::logits(const Context& ctx, const Var& hidden, const Adapters& adapters) const {
  const Modules ends(*weights_, adapters, config_.layers);
  const Matrix& weight = ends.matrix(config_.tied_head ? kEmbeddingName : kHeadName);
  const Linear head = ends.linear(kHeadName, weight).scaled(config_.logit_scale);
  return vocabulary_.all_logits(ctx, head.to_f32(ctx, hidden));
}

Var Model::embed(const Context& ctx, const Batch& batch) const {
  const Modules ends(*weights_, {}, config_.layers);
  return vocabulary_.embed(ctx, ends.matrix(kEmbeddingName), batch.tokens);
}

Var Model::layer(const Context& ctx, const Batch& batch, size_t index, const Var& input,
                 Tensor& selection, const Adapters& adapters) const {
  require(pipeline_.stages() == 1, kOnlyInference);
  return run_layer(ctx, batch, index, input, selection, adapters, angles_of(ctx, batch));
}

Var Model::run_layer(const Context& ctx, const Batch& batch, size_t index, const Var& input,
                     Tensor& selection, const Adapters& adapters, const Tensor& angles) const {
  if (owns_indexer(index)) {
    selection = {};
  }
  return decoder_layer(
      {ctx, held_config_, shard_, batch, angles, index, Modules(*weights_, adapters, index)}, input,
      selection);
}

Var Model::final_norm(const Context& ctx, const Var& hidden) const {
  const Modules ends(*weights_, {}, config_.layers);
  return rms_norm(ctx, hidden, ends.vector("model.norm.weight"), config_.norm_epsilon);
}

Tensor Model::angles_of(const Context& ctx, const Batch& batch) const {
  return rope_angles(ctx, batch.layout.positions, frequencies_, config_.rope.magnitude);
}

bool Model::may_train(size_t block, const Adapters& adapters) const {
  const auto adapts = [&](const Adapter* adapter) { return !adapter->block(block).empty(); };
  return parameters_.trainable() || std::ranges::any_of(adapters.all(), adapts);
}

void Model::check_sequence(std::span<const Token> tokens, const std::string& what) const {
  require(!tokens.empty(), what, " has no tokens");
  require(std::ssize(tokens) <= config_.max_positions, what, " has ", tokens.size(),
          " tokens, and the model's max_position_embeddings is ", config_.max_positions);
  for (const Token token : tokens) {
    require(token >= 0 && token < config_.vocabulary, what, " holds the token id ", token,
            ", outside the model's vocabulary of ", config_.vocabulary);
  }
}

void Model::check_adapters(const Adapters& adapters) const {
  for (const Adapter* adapter : adapters.all()) {
    require(adapter->base().table == table_,
            "this adapter was created or loaded for another model");
  }
}

Backend::Pass Model::repeatable(Backend::Pass pass) const {
  const bool asks_the_host = memory_.streamed || memory_.offload.adapter || ranks().size() > 1;
  return asks_the_host ? pass : backend_->repeatable(std::move(pass));
}

void Model::save(const std::filesystem::path& folder) const {
  require(parameters_.trainable(), "only a model loaded as trainable has weights to save");
  std::vector<std::string> names;
  for (const BlockSpec& block : table_->blocks) {
    for (const FileTensor& tensor : file_tensors(block)) {
      for (const auto& [spec, expert] : tensor.parts) {
        names.push_back(parameter_name(block, *spec, expert));
      }
    }
  }
  const auto gather = [&](size_t index) { return parameters_.read(*backend_, names[index]); };
  write_gathered(shard_.ranks, names.size(), gather, [&](const ValuesAt& values) {
    size_t next = 0;
    write_checkpoint(folder, *table_,
                     [&](const BlockSpec&, const TensorSpec&, int64_t) { return values(next++); });
  });
}

CacheWidths Model::cache_widths() const {
  CacheWidths widths;
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    widths.emplace_back();
    if (pipeline_.layers().holds(layer)) {
      widths.back() = family_of(config_).cache_widths(held_config_, layer);
    }
  }
  return widths;
}

}  // namespace nybble
