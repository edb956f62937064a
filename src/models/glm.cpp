// GLM and DeepSeek: multi-head latent attention, over all keys or those that an indexer selects.

#include "models/family.h"
#include "nn/observer.h"
#include "ops/attention.h"
#include "ops/norm.h"
#include "ops/rearrange.h"
#include "ops/rope.h"

namespace nybble {
namespace {

enum CachePart : uint8_t { kLatents, kIndexerKeys };

constexpr float kIndexerNormEpsilon = 1e-6F;

bool owns_indexer(const ModelConfig& config, size_t layer) {
  return config.indexer && config.indexer->owners[layer];
}

void add_tensors(const ModelConfig& config, size_t layer, TensorTable& table) {
  const LatentConfig& mla = config.latent.value();
  const int64_t hidden = config.hidden;
  const int64_t heads = config.heads;
  BlockSpec& block = table.blocks.back();
  const auto add = [&](const char* name, Role role, int64_t rows, int64_t cols) {
    block.tensors.push_back({str("self_attn.", name), role, {rows, cols}});
  };

  const int64_t query_width = heads * (mla.nope_dim + mla.rope_dim);
  if (mla.query_rank > 0) {
    add("q_a_proj", Role::attention, mla.query_rank, hidden);
    add("q_a_layernorm.weight", Role::gain, 1, mla.query_rank);
    add("q_b_proj", Role::attention, query_width, mla.query_rank);
  } else {
    add("q_proj", Role::attention, query_width, hidden);
  }
  add("kv_a_proj_with_mqa", Role::attention, mla.key_rank + mla.rope_dim, hidden);
  add("kv_a_layernorm.weight", Role::gain, 1, mla.key_rank);
  add("kv_b_proj", Role::attention, heads * (mla.nope_dim + mla.value_dim), mla.key_rank);
  add("o_proj", Role::attention, hidden, heads * mla.value_dim);
  if (!config.indexer) {
    return;
  }
  const IndexerConfig& indexer = *config.indexer;
  if (!indexer.owners[layer]) {
    table.spares.push_back(
        {block.prefix + "self_attn.indexer.", "this layer shares an earlier layer's indexer"});
    return;
  }
  add("indexer.wq_b", Role::indexer, indexer.heads * indexer.dim, mla.query_rank);
  add("indexer.wk", Role::indexer, indexer.dim, hidden);
  add("indexer.k_norm.weight", Role::gain, 1, indexer.dim);
  add("indexer.k_norm.bias", Role::bias, 1, indexer.dim);
  add("indexer.weights_proj", Role::indexer, indexer.heads, hidden);
}

std::vector<int64_t> cache_widths(const ModelConfig& config, size_t layer) {
  const LatentConfig& mla = config.latent.value();
  std::vector<int64_t> widths{mla.key_rank + mla.rope_dim};
  if (owns_indexer(config, layer)) {
    widths.push_back(config.indexer.value().dim);
  }
  return widths;
}

/// One of the attention's linear layers, or none unless it is `needed`.
Linear linear(const Layer& layer, const char* name, bool needed = true) {
  return needed ? layer.modules.linear(std::string("self_attn.") + name) : Linear();
}

Var remember_indexer_keys(const Layer& layer, const Var& projected) {
  const Modules& modules = layer.modules;
  const Tensor normed =
      layer_norm(layer.ctx, projected.value, modules.vector("self_attn.indexer.k_norm.weight"),
                 modules.vector("self_attn.indexer.k_norm.bias"), kIndexerNormEpsilon);
  const bool interleaved = layer.config.indexer.value().interleaved;
  return layer.remember(kIndexerKeys, Columns::all_of({normed}).rotated(layer.angles, interleaved));
}

/// The keys that each token attends to. The published scores carry positive constant factors, which
/// do not change the choice.
Tensor run_indexer(const Layer& layer, const Var& queries, const Var& weights, const Var& keys) {
  const IndexerConfig& indexer = layer.config.indexer.value();
  const Context ctx = layer.ctx.untaped();
  const Var rotated = rope(ctx, queries, layer.angles,
                           {.head_dim = indexer.dim, .interleaved = indexer.interleaved});
  return select_keys(ctx, {rotated.value, weights.value, keys.value, layer.batch.layout},
                     indexer.top_k);
}

/// Each head's rows of kv_b_proj are its key expansion, then its value expansion.
HeadSplit key_expansion(const ModelConfig& config) {
  const LatentConfig& mla = config.latent.value();
  return {config.heads, mla.nope_dim + mla.value_dim, 0, mla.nope_dim};
}

HeadSplit value_expansion(const ModelConfig& config) {
  const LatentConfig& mla = config.latent.value();
  return {config.heads, mla.nope_dim + mla.value_dim, mla.nope_dim, mla.value_dim};
}

/// Moves each head's query into the keys' latent space, but for its rotary part.
Var absorb(const Layer& layer, const Var& queries) {
  const Context& ctx = layer.ctx;
  const ModelConfig& config = layer.config;
  const LatentConfig& mla = config.latent.value();

  const auto [plain, rotary] =
      split_columns(ctx, queries.with_cols(mla.nope_dim + mla.rope_dim), mla.nope_dim);
  const Var plain_heads = join_columns(ctx, plain).with_cols(config.heads * mla.nope_dim);
  const Var latent =
      linear(layer, "kv_b_proj").by_head_transposed(ctx, plain_heads, key_expansion(config));
  return join_columns(ctx, Columns::all_of(latent.with_cols(mla.key_rank)),
                      rotary.rotated(layer.angles, config.rope.interleaved))
      .with_cols(config.heads * (mla.key_rank + mla.rope_dim));
}

struct QueriesAndKeys {
  Var queries;
  Var keys;
};

/// Also runs the indexer, whose linear layers read the same two inputs as the attention's. It
/// leaves `selection` absent while no token can see more than top_k keys.
QueriesAndKeys latent_queries_and_keys(const Layer& layer, const Var& x, Tensor& selection) {
  const Context& ctx = layer.ctx;
  const ModelConfig& config = layer.config;
  const LatentConfig& mla = config.latent.value();
  const bool indexes = owns_indexer(config, layer.index) && !selection;
  const bool selects = indexes && layer.batch.layout.max_keys > config.indexer.value().top_k;
  const Tensor& key_gain = layer.modules.vector("self_attn.kv_a_layernorm.weight");

  const auto [low_queries, low_keys, raw_index_keys, index_weights] =
      apply_each(ctx, x,
                 {linear(layer, mla.query_rank > 0 ? "q_a_proj" : "q_proj"),
                  linear(layer, "kv_a_proj_with_mqa"), linear(layer, "indexer.wk", indexes),
                  linear(layer, "indexer.weights_proj", selects).in_f32()});

  const auto [latent, rotary] = split_columns(ctx, low_keys, mla.key_rank);
  const Var keys = layer.remember(kLatents, latent.normed(key_gain, mla.norm_epsilon),
                                  rotary.rotated(layer.angles, config.rope.interleaved));
  if (ctx.observer != nullptr) {
    const Var normed = join_columns(ctx.untaped(), latent.normed(key_gain, mla.norm_epsilon));
    ctx.observer->input(ctx, layer.index, "self_attn.kv_b_proj", normed.value, {});
  }
  const Var index_keys = indexes ? remember_indexer_keys(layer, raw_index_keys) : Var();
  if (mla.query_rank == 0) {
    return {absorb(layer, low_queries), layer.recall(kLatents, keys)};
  }

  const Tensor& query_gain = layer.modules.vector("self_attn.q_a_layernorm.weight");
  const auto [queries, index_queries] =
      apply_each(ctx, rms_norm(ctx, low_queries, query_gain, mla.norm_epsilon),
                 {linear(layer, "q_b_proj"), linear(layer, "indexer.wq_b", selects)});
  if (selects) {
    selection =
        run_indexer(layer, index_queries, index_weights, layer.recall(kIndexerKeys, index_keys));
    if (ctx.observer != nullptr) {
      ctx.observer->selection(ctx, layer.index, selection);
    }
  }
  return {absorb(layer, queries), layer.recall(kLatents, keys, selection)};
}

/// The absorbed form: queries move into the latent space, and keys and values never leave it.
/// Training uses it too, so that it gives the sampler's bits.
Var latent_attention(const Layer& layer, const Var& x, Tensor& selection) {
  const Context& ctx = layer.ctx;
  const ModelConfig& config = layer.config;
  const LatentConfig& mla = config.latent.value();

  const auto [queries, keys] = latent_queries_and_keys(layer, x, selection);
  const Var mixed = attend(ctx, queries, keys, {},
                           {.selection = selection,
                            .layout = layer.batch.layout,
                            .heads = config.heads,
                            .key_heads = 1,
                            .key_dim = mla.key_rank + mla.rope_dim,
                            .value_dim = mla.key_rank,
                            .scale = config.softmax_scale});
  const Var values = linear(layer, "kv_b_proj").by_head(ctx, mixed, value_expansion(config));
  return linear(layer, "o_proj")(ctx, values);
}

}  // namespace

const Family kGlmFamily{add_tensors, cache_widths, latent_attention};

}  // namespace nybble
