#include "bench/slice.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/random.h"
#include "models/family.h"
#include "models/sharding.h"
#include "nn/resident_weights.h"

namespace nybble::bench {
namespace {

ModelConfig glm_config(Depth depth, bool miniature) {
  require(depth.dense_layers <= depth.layers, "a slice of ", depth.layers, " layers cannot have ",
          depth.dense_layers, " dense ones");
  const auto size = [miniature](int64_t full, int64_t tiny) { return miniature ? tiny : full; };
  constexpr float kEpsilon = 1e-5F;
  constexpr double kRopeTheta = 8e6;

  const LatentConfig latent{.query_rank = size(2048, 64),
                            .key_rank = size(512, 64),
                            .nope_dim = size(192, 32),
                            .rope_dim = size(64, 16),
                            .value_dim = size(256, 32),
                            .norm_epsilon = kEpsilon};
  IndexerConfig indexer{
      .heads = size(32, 4), .dim = size(128, 32), .top_k = size(2048, 32), .interleaved = true};
  MixtureConfig mixture{.experts = size(256, 16),
                        .width = size(2048, 64),
                        .shared_width = size(2048, 64),
                        .selection_bias = true,
                        .rule = {.top_k = 8, .sigmoid = true, .normalize = true, .scale = 2.5F}};
  for (int64_t layer = 0; layer < depth.layers; ++layer) {
    indexer.owners.push_back(layer < 2 || layer % 4 == 2);
    mixture.layers.push_back(layer >= depth.dense_layers);
  }
  RopeConfig rope{.interleaved = true};
  for (int64_t column = 0; column < latent.rope_dim; column += 2) {
    const double exponent = static_cast<double>(column) / static_cast<double>(latent.rope_dim);
    rope.frequencies.push_back(static_cast<float>(std::pow(kRopeTheta, -exponent)));
  }

  return {.model_type = "glm_moe_dsa",
          .vocabulary = size(154880, 500),
          .hidden = size(6144, 128),
          .layers = depth.layers,
          .prediction_layers = 1,
          .max_positions = 1 << 20,
          .heads = size(64, 4),
          .dense_width = size(12288, 256),
          .norm_epsilon = kEpsilon,
          .softmax_scale = 1 / std::sqrt(static_cast<float>(latent.nope_dim + latent.rope_dim)),
          .initializer_range = RandomData::kWeightDeviation,
          .rope = rope,
          .mixture = mixture,
          .latent = latent,
          .indexer = indexer};
}

bool is_named(const TensorSpec& tensor, const std::string& ending) {
  return !tensor.is_vector() && tensor.role != Role::embedding &&
         (tensor.name == ending || tensor.name.ends_with(str(".", ending)));
}

std::unique_ptr<WeightStore> random_weights(const Slice& slice, const TensorTable& table,
                                            Backend& backend, const RandomData& data,
                                            uint64_t seed) {
  auto weights = std::make_unique<ResidentWeights>();
  for (const BlockSpec& spec : table.blocks) {
    Block block;
    for (const TensorSpec& tensor : spec.tensors) {
      RandomWeight weight = slice.weight(tensor);
      weight.seed = named_seed(named_seed(seed, spec.prefix), tensor.name);
      if (tensor.is_vector()) {
        const float value = tensor.role == Role::gain ? 1 : 0;
        block.vectors[tensor.name] = backend.upload(std::vector(weight.shape.cols, value));
      } else {
        block.matrices[tensor.name] = {
            backend.load_weight(random_matrices(data, weight, tensor.role))};
      }
    }
    weights->add(std::move(block));
  }
  backend.arena().trim();
  return weights;
}

}  // namespace

Slice::Slice(Depth depth, std::vector<std::string> also, bool miniature)
    : config(glm_config(depth, miniature)), table(tensor_table(config)), also(std::move(also)) {
  for (const std::string& ending : this->also) {
    const auto holds_it = [&](const BlockSpec& block) {
      return std::ranges::any_of(
          block.tensors, [&](const TensorSpec& tensor) { return is_named(tensor, ending); });
    };
    require(std::ranges::any_of(table.blocks, holds_it), "'", ending,
            "' names no linear layer to quantize: give the end of a name, such as o_proj");
  }
}

void Slice::place(const Shard& rank) {
  shard = rank;
  table = placed(std::move(table), shard);
}

RandomWeight Slice::weight(const TensorSpec& tensor) const {
  const auto names_it = [&](const std::string& ending) { return is_named(tensor, ending); };
  return {.matrices = tensor.held_count(),
          .shape = tensor.held_shape(),
          .nvfp4 = quantized &&
                   (tensor.role == Role::routed_expert || std::ranges::any_of(also, names_it))};
}

int64_t Slice::bytes() const {
  int64_t total = 0;
  for (const BlockSpec& block : table.blocks) {
    for (const TensorSpec& tensor : block.tensors) {
      total += weight(tensor).bytes();
    }
  }
  return total;
}

std::vector<HostMatrix> random_matrices(const RandomData& data, const RandomWeight& weight,
                                        Role role) {
  if (role != Role::embedding) {
    return data.matrices(weight);
  }
  const Tensor rows = data.activations(weight.seed, DType::bf16, weight.shape);
  return {{.encoding = Encoding::bf16,
           .shape = weight.shape,
           .data = rows.data<std::byte>(),
           .owner = std::make_shared<Tensor>(rows)}};
}

std::unique_ptr<Model> random_model(const Slice& slice, const std::shared_ptr<Backend>& backend,
                                    DType activations, const RandomData& data, uint64_t seed,
                                    const MemoryOptions& memory) {
  return std::make_unique<Model>(slice.config, backend, activations,
                                 random_weights(slice, slice.table, *backend, data, seed), memory,
                                 slice.shard);
}

std::unique_ptr<WeightStore> random_prediction_layer(Slice slice, Backend& backend,
                                                     const RandomData& data, uint64_t seed) {
  slice.quantized = false;
  return random_weights(slice, prediction_table(slice.config), backend, data, seed);
}

Adapter random_adapter(const Model& model, const RandomData& data, const AdapterOptions& options) {
  Adapter adapter = Adapter::uninitialized(model.adapter_base(), options);
  for (const Parameter& parameter : adapter.parameters().all()) {
    const Tensor values = data.stacked({.seed = named_seed(options.seed, parameter.names.front()),
                                        .shape = parameter.value.shape()});
    model.backend().convert(values, parameter.value);
    model.backend().convert(values, parameter.master);
  }
  return adapter;
}

std::vector<Token> random_tokens(const ModelConfig& config, uint64_t seed, int64_t count) {
  Random random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) {
    token = random.between(0, static_cast<int>(config.vocabulary) - 1);
  }
  return tokens;
}

}  // namespace nybble::bench
