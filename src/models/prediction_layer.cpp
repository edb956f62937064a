#include "models/prediction_layer.h"

#include <algorithm>
#include <utility>

#include "models/decoder_layer.h"
#include "models/family.h"
#include "models/inventory.h"
#include "models/sharding.h"
#include "ops/norm.h"
#include "ops/rearrange.h"
#include "ops/rope.h"

namespace nybble {
namespace {

/// Gives a store's one block under any number, so that the layer can go by its own.
class OnlyBlock : public WeightStore {
 public:
  explicit OnlyBlock(std::unique_ptr<WeightStore> store) : store_(std::move(store)) {}

  std::shared_ptr<const Block> block(size_t /*index*/) const override { return store_->block(0); }
  int64_t bytes() const override { return store_->bytes(); }

 private:
  std::unique_ptr<WeightStore> store_;
};

std::unique_ptr<WeightStore> load_weights(const Model& model) {
  const std::unique_ptr<Checkpoint> stored = open_prediction_layer(model);
  const auto trunk = model.adapter_base().checkpoint;
  require(stored != nullptr, trunk ? trunk->folder().string() : "this model",
          " has no prediction (MTP) layer: ",
          model.config().prediction_layers == 0
              ? "its num_nextn_predict_layers is 0 or absent"
              : str("no file holds a tensor of model.layers.", model.config().layers));
  return load_resident(model.backend(), *stored,
                       placed(prediction_table(model.config()), model.shard()), nullptr);
}

}  // namespace

bool has_prediction_layer(const ModelConfig& config, const Checkpoint& checkpoint) {
  const std::string prefix = prediction_table(config).blocks.front().prefix;
  const auto next = checkpoint.tensors().lower_bound(prefix);
  return config.prediction_layers > 0 && next != checkpoint.tensors().end() &&
         next->first.starts_with(prefix);
}

std::unique_ptr<Checkpoint> open_prediction_layer(const Model& model) {
  const AdapterBase base = model.adapter_base();
  if (!base.checkpoint) {
    return nullptr;
  }
  auto checkpoint = std::make_unique<Checkpoint>(*base.checkpoint);
  include_unlisted_spares(*checkpoint, *base.table);
  if (!has_prediction_layer(model.config(), *checkpoint)) {
    return nullptr;
  }
  TensorTable table = *base.table;
  const TensorTable own = prediction_table(model.config());
  table.blocks.push_back(own.blocks.front());
  std::erase_if(table.spares,
                [&](const Spare& spare) { return spare.prefix == table.blocks.back().prefix; });
  table.spares.insert(table.spares.end(), own.spares.begin(), own.spares.end());
  check_inventory(*checkpoint, table);
  return checkpoint;
}

PredictionLayer::PredictionLayer(const Model& model)
    : PredictionLayer(model, load_weights(model)) {}

PredictionLayer::PredictionLayer(const Model& model, std::unique_ptr<WeightStore> weights)
    : model_(&model),
      config_(held_config(with_prediction_layer(model.config()), model.shard().layout)),
      weights_(std::make_unique<OnlyBlock>(std::move(weights))),
      frequencies_(model.backend().upload(config_.rope.frequencies)) {}

Var PredictionLayer::forward(const Context& ctx, const Batch& batch, const Var& states) const {
  Tensor selection;
  return forward(ctx, batch, states, batch.layout.positions, selection);
}

Var PredictionLayer::forward(const Context& ctx, const Batch& batch, const Var& states,
                             const Tensor& positions, Tensor& selection) const {
  const size_t index = config_.layers - 1;
  const Tensor angles = rope_angles(ctx, positions, frequencies_, config_.rope.magnitude);
  const Layer layer{
      ctx, config_, model_->shard(), batch, angles, index, Modules(*weights_, {}, index)};
  const auto normed = [&](const Var& x, const char* gain) {
    return Columns::all_of(x).normed(layer.modules.vector(gain), config_.norm_epsilon);
  };

  const Var joined = join_columns(ctx, normed(model_->embed(ctx, batch), "enorm.weight"),
                                  normed(layer.rows.own(ctx, states), "hnorm.weight"));
  const Var output = decoder_layer(layer, layer.linear("eh_proj", joined), selection);
  return rms_norm(ctx, output, layer.modules.vector("shared_head.norm.weight"),
                  config_.norm_epsilon);
}

CacheWidths PredictionLayer::cache_widths() const {
  CacheWidths widths(config_.layers);
  widths.back() = family_of(config_).cache_widths(config_, widths.size() - 1);
  return widths;
}

}  // namespace nybble
