#include "models/family.h"

#include "models/feed_forward.h"

namespace nybble {
namespace {

/// A vocabulary that has one for every rank is cut into whole tiles of Hopper's products.
constexpr int64_t kWordTile = 64;

std::string layer_prefix(int64_t layer) {
  return str("model.layers.", layer, ".");
}

void add_layer(const ModelConfig& config, int64_t layer, TensorTable& table) {
  const Shape gain{1, config.hidden};
  table.blocks.push_back({layer_prefix(layer),
                          {{"input_layernorm.weight", Role::gain, gain},
                           {"post_attention_layernorm.weight", Role::gain, gain}}});
  family_of(config).add_tensors(config, layer, table);
  add_feed_forward_tensors(config, layer, table.blocks.back());
}

}  // namespace

const Family& family_of(const ModelConfig& config) {
  return config.latent ? kGlmFamily : kLlamaFamily;
}

TensorTable prediction_table(const ModelConfig& config) {
  TensorTable table;
  add_layer(with_prediction_layer(config), config.layers, table);
  std::vector<TensorSpec>& tensors = table.blocks.back().tensors;
  for (const char* name : {"enorm.weight", "hnorm.weight", "shared_head.norm.weight"}) {
    tensors.push_back({name, Role::gain, {1, config.hidden}});
  }
  tensors.push_back({"eh_proj", Role::dense_mlp, {config.hidden, 2 * config.hidden}});
  for (const char* copy : {"embed_tokens.", "shared_head.head."}) {
    table.spares.push_back({layer_prefix(config.layers) + copy, "the trunk's is used"});
  }
  return table;
}

TensorTable tensor_table(const ModelConfig& config) {
  TensorTable table;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    add_layer(config, layer, table);
  }
  for (int64_t extra = 0; extra < config.prediction_layers; ++extra) {
    table.spares.push_back({layer_prefix(config.layers + extra), "multi-token prediction layer"});
  }

  const Shape gain{1, config.hidden};
  const Shape words{config.vocabulary, config.hidden};
  const Cut by_word = Cut::rows(config.vocabulary >= kWordTile * config.heads ? kWordTile : 1);
  table.blocks.push_back({"",
                          {{kEmbeddingName, Role::embedding, words, 1, "", by_word},
                           {"model.norm.weight", Role::gain, gain}}});
  if (config.tied_head) {
    table.spares.push_back({str(kHeadName, "."), "the head is tied to the embedding"});
  } else {
    table.blocks.back().tensors.push_back({kHeadName, Role::head, words, 1, "", by_word});
  }
  return table;
}

}  // namespace nybble
