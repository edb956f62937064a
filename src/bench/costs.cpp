#include "bench/costs.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace nybble::bench {
namespace {

/// Pairs of a query and a key, if each query takes up to `most` keys.
double pairs(const Pass& pass, int64_t most) {
  int64_t total = 0;
  for (int64_t position = pass.cached; position < pass.cached + pass.tokens; ++position) {
    total += std::min(position + 1, most);
  }
  return static_cast<double>(total * pass.sequences);
}

/// With few keys, all are selected and none needs a score.
bool selects(const ModelConfig& config, const Pass& pass) {
  return pass.cached + pass.tokens > config.indexer->top_k;
}

double active_share(const MixtureConfig& mixture, int64_t tokens) {
  const double chance = static_cast<double>(mixture.rule.top_k) / mixture.experts;
  return 1 - std::pow(1 - chance, tokens);
}

/// One forward product with a matrix of a block, and with its adapter.
struct LinearCost {
  double bytes = 0;
  double flops = 0;
  double adapter_flops = 0;
};

LinearCost linear_cost(const Slice& slice, const Adapter* adapter, const Pass& pass, size_t block,
                       const TensorSpec& tensor) {
  const ModelConfig& config = slice.config;
  const bool scores_keys = tensor.role == Role::indexer && !tensor.name.ends_with(".wk");
  if (tensor.is_vector() || tensor.role == Role::embedding ||
      (scores_keys && !selects(config, pass))) {
    return {};
  }
  const bool attends = tensor.role == Role::attention || tensor.role == Role::indexer;
  const bool outputs_only = !attends && std::cmp_greater_equal(block + 1, config.layers);
  const int64_t tokens = pass.sequences * (outputs_only ? pass.outputs : pass.tokens);
  const bool routed = tensor.role == Role::routed_expert;
  const double rows = tokens * (routed ? config.mixture.rule.top_k : 1);
  const double share = routed ? active_share(config.mixture, tokens) : 1;

  double factors = 0;
  if (adapter != nullptr && adapter->block(block).contains(tensor.name)) {
    const Lora& lora = adapter->block(block).at(tensor.name);
    factors = lora.a.weight->shape().size() + lora.b.weight->shape().size();
  }
  return {.bytes = share * (slice.weight(tensor).bytes() + 2 * factors * tensor.count),
          .flops = 2 * rows * tensor.shape.size(),
          .adapter_flops = 2 * rows * factors};
}

Cost keys_cost(const ModelConfig& config, const Pass& pass, size_t layer) {
  const IndexerConfig& indexer = *config.indexer;
  const int64_t key_dim = config.latent->key_rank + config.latent->rope_dim;
  Cost cost{.bytes = 2.0 * pass.sequences * std::min(pass.cached, indexer.top_k) * key_dim,
            .flops = attention_flops(config, pass)};
  if (indexer.owners[layer] && selects(config, pass)) {
    cost.bytes += 2.0 * pass.sequences * pass.cached * indexer.dim;
    cost.flops += indexer_flops(config, pass);
  }
  return cost;
}

}  // namespace

double attention_flops(const ModelConfig& config, const Pass& pass) {
  const int64_t value_dim = config.latent->key_rank;
  const int64_t key_dim = value_dim + config.latent->rope_dim;
  return 2 * pairs(pass, config.indexer->top_k) * config.heads * (key_dim + value_dim);
}

/// Five products: the scores again, and the gradients of the probabilities, values, queries and
/// keys.
double attention_gradient_flops(const ModelConfig& config, const Pass& pass) {
  const int64_t value_dim = config.latent->key_rank;
  const int64_t key_dim = value_dim + config.latent->rope_dim;
  return 2 * pairs(pass, config.indexer->top_k) * config.heads * (3 * key_dim + 2 * value_dim);
}

double indexer_flops(const ModelConfig& config, const Pass& pass) {
  return 2 * pairs(pass, config.max_positions) * config.indexer->heads * config.indexer->dim;
}

Cost forward_cost(const Slice& slice, const Adapter* adapter, const Pass& pass) {
  Cost total;
  for (size_t block = 0; block < slice.table.blocks.size(); ++block) {
    for (const TensorSpec& tensor : slice.table.blocks[block].tensors) {
      const LinearCost cost = linear_cost(slice, adapter, pass, block, tensor);
      total.bytes += cost.bytes;
      total.flops += cost.flops + cost.adapter_flops;
    }
    if (std::cmp_less(block, slice.config.layers)) {
      const Cost keys = keys_cost(slice.config, pass, block);
      total.bytes += keys.bytes;
      total.flops += keys.flops;
    }
  }
  return total;
}

Cost training_cost(const Slice& slice, const Adapter& adapter, const Pass& pass) {
  Cost total = forward_cost(slice, &adapter, pass);
  bool tracked = false;  // whether an adapter comes before this point, which so needs a gradient
  for (size_t block = 0; block < slice.table.blocks.size(); ++block) {
    if (!tracked && adapter.block(block).empty()) {
      continue;
    }
    const int again = std::cmp_less(block + 1, slice.config.layers) ? 1 : 0;
    const auto is_attention = [](const auto& lora) { return lora.first.starts_with("self_attn."); };
    const bool attention_tracked =
        tracked || std::ranges::any_of(adapter.block(block), is_attention);
    for (const TensorSpec& tensor : slice.table.blocks[block].tensors) {
      if (tensor.role == Role::indexer) {
        continue;
      }
      const LinearCost cost = linear_cost(slice, &adapter, pass, block, tensor);
      const bool follows_adapter = cost.adapter_flops > 0 && tensor.name.ends_with("down_proj");
      const int products = again + (attention_tracked || follows_adapter ? 1 : 0);
      total.bytes += products * cost.bytes;
      total.flops += products * cost.flops + (again + 2) * cost.adapter_flops;
    }
    if (std::cmp_less(block, slice.config.layers)) {
      total.flops += again * attention_flops(slice.config, pass);
      total.flops += attention_tracked ? attention_gradient_flops(slice.config, pass) : 0;
    }
    tracked = true;
  }
  return total;
}

}  // namespace nybble::bench
