#include "models/family.h"

#include "models/feed_forward.h"

namespace nybble {

const Family& family_of(const ModelConfig& config) {
  return config.latent ? kGlmFamily : kLlamaFamily;
}

TensorTable tensor_table(const ModelConfig& config) {
  const Shape gain{1, config.hidden};
  const auto prefix = [](int64_t layer) { return str("model.layers.", layer, "."); };

  TensorTable table;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    table.blocks.push_back({prefix(layer),
                            {{"input_layernorm.weight", Role::gain, gain},
                             {"post_attention_layernorm.weight", Role::gain, gain}}});
    family_of(config).add_tensors(config, layer, table);
    add_feed_forward_tensors(config, layer, table.blocks.back());
  }
  for (int64_t extra = 0; extra < config.prediction_layers; ++extra) {
    table.spares.push_back({prefix(config.layers + extra), "multi-token prediction layer"});
  }

  const Shape words{config.vocabulary, config.hidden};
  table.blocks.push_back(
      {"", {{kEmbeddingName, Role::embedding, words}, {"model.norm.weight", Role::gain, gain}}});
  if (config.tied_head) {
    table.spares.push_back({str(kHeadName, "."), "the head is tied to the embedding"});
  } else {
    table.blocks.back().tensors.push_back({kHeadName, Role::head, words});
  }
  return table;
}

}  // namespace nybble
