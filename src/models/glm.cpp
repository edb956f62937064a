// GLM and DeepSeek: multi-head latent attention, over all keys or those that an indexer selects.
//
// Ranks divide the products by heads, but attention itself by rows: all heads read the same keys,
// so a rank that took only some of them would read as much as one that took all.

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
  const auto add = [&](const char* name, Role role, int64_t rows, int64_t cols, Cut cut = {}) {
    block.tensors.push_back({str("self_attn.", name), role, {rows, cols}, 1, "", cut});
  };

  const int64_t query_dim = mla.nope_dim + mla.rope_dim;
  const int64_t expanded_dim = mla.nope_dim + mla.value_dim;
  if (mla.query_rank > 0) {
    add("q_a_proj", Role::attention, mla.query_rank, hidden);
    add("q_a_layernorm.weight", Role::gain, 1, mla.query_rank);
    add("q_b_proj", Role::attention, heads * query_dim, mla.query_rank, Cut::rows(query_dim));
  } else {
    add("q_proj", Role::attention, heads * query_dim, hidden, Cut::rows(query_dim));
  }
  add("kv_a_proj_with_mqa", Role::attention, mla.key_rank + mla.rope_dim, hidden);
  add("kv_a_layernorm.weight", Role::gain, 1, mla.key_rank);
  add("kv_b_proj", Role::attention, heads * expanded_dim, mla.key_rank, Cut::rows(expanded_dim));
  add("o_proj", Role::attention, hidden, heads * mla.value_dim, Cut::cols(mla.value_dim));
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
  const Columns keys = Columns::all_of(layer.rows.all(layer.ctx, {normed}));
  return layer.remember(kIndexerKeys, keys.rotated(layer.angles, interleaved));
}

/// The keys that each of this rank's tokens attends to. The published scores carry positive
/// constant factors, which do not change the choice.
Tensor run_indexer(const Layer& layer, const Batch& own, const Var& queries, const Var& weights,
                   const Var& keys) {
  const IndexerConfig& indexer = layer.config.indexer.value();
  const Context ctx = layer.ctx.untaped();
  const Var rotated =
      rope(ctx, layer.rows.own(ctx, queries), layer.rows.own(ctx, {layer.angles}).value,
           {.head_dim = indexer.dim, .interleaved = indexer.interleaved});
  const Tensor visible = own.recall(ctx, kIndexerKeys, keys, {}).value;
  return select_keys(ctx, {rotated.value, weights.value, visible, own.layout}, indexer.top_k);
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
QueriesAndKeys latent_queries_and_keys(const Layer& layer, const Batch& own, const Var& x,
                                       Tensor& selection) {
  const Context& ctx = layer.ctx;
  const ModelConfig& config = layer.config;
  const LatentConfig& mla = config.latent.value();
  const bool indexes = owns_indexer(config, layer.index) && !selection;
  const bool selects = indexes && layer.batch.layout.max_keys > config.indexer.value().top_k;
  const Tensor& key_gain = layer.modules.vector("self_attn.kv_a_layernorm.weight");

  // Low-rank vectors are narrower than the input, so ranks exchange those if they can.
  const bool low_rank = mla.query_rank > 0;
  const Layer first = low_rank ? layer.on_own_rows() : layer;
  const auto [low_queries, low_keys, raw_index_keys, index_weights] =
      apply_each(ctx, first.rows.all(ctx, x),
                 {linear(first, low_rank ? "q_a_proj" : "q_proj"),
                  linear(first, "kv_a_proj_with_mqa"), linear(first, "indexer.wk", indexes),
                  linear(first, "indexer.weights_proj", selects).in_f32()});

  const auto [latent, rotary] =
      split_columns(ctx, low_rank ? layer.rows.all(ctx, low_keys) : low_keys, mla.key_rank);
  const Var keys = layer.remember(kLatents, latent.normed(key_gain, mla.norm_epsilon),
                                  rotary.rotated(layer.angles, config.rope.interleaved));
  if (ctx.observer != nullptr) {
    const Var normed = join_columns(ctx.untaped(), latent.normed(key_gain, mla.norm_epsilon));
    ctx.observer->input(ctx, layer.index, "self_attn.kv_b_proj", normed.value, {});
  }
  const Var index_keys = indexes ? remember_indexer_keys(layer, raw_index_keys) : Var();
  if (!low_rank) {
    return {absorb(layer, low_queries), own.recall(ctx, kLatents, keys, {})};
  }

  const Tensor& query_gain = layer.modules.vector("self_attn.q_a_layernorm.weight");
  const auto [queries, index_queries] =
      apply_each(ctx, layer.rows.all(ctx, rms_norm(ctx, low_queries, query_gain, mla.norm_epsilon)),
                 {linear(layer, "q_b_proj"), linear(layer, "indexer.wq_b", selects)});
  if (selects) {
    selection = run_indexer(layer, own, index_queries, index_weights, index_keys);
    if (ctx.observer != nullptr) {
      ctx.observer->selection(ctx, layer.index, selection);
    }
  }
  return {absorb(layer, queries), own.recall(ctx, kLatents, keys, selection)};
}

/// The absorbed form: queries move into the latent space, and keys and values never leave it.
/// Training uses it too, so that it gives the sampler's bits.
Var latent_attention(const Layer& layer, const Var& x, Tensor& selection) {
  const Context& ctx = layer.ctx;
  const ModelConfig& config = layer.config;
  const LatentConfig& mla = config.latent.value();

  const RowShares& rows = layer.rows;
  const Batch own = layer.batch.with_queries(*ctx.backend, rows.own().begin, rows.own().count);
  auto [queries, keys] = latent_queries_and_keys(layer, own, x, selection);
  queries = rows.with_all_heads(ctx, queries);
  if (!rows.alone() && own.cache == nullptr) {
    keys = row_range(ctx, keys, 0, rows.own().end());
  }
  const Var mixed = attend(ctx, queries, keys, {},
                           {.selection = selection,
                            .layout = own.layout,
                            .heads = config.heads * layer.shard.layout.tp,
                            .key_heads = 1,
                            .key_dim = mla.key_rank + mla.rope_dim,
                            .value_dim = mla.key_rank,
                            .scale = config.softmax_scale});
  const Var values = linear(layer, "kv_b_proj")
                         .by_head(ctx, rows.with_own_heads(ctx, mixed), value_expansion(config));
  return layer.summed(linear(layer, "o_proj"), values);
}

}  // namespace

const Family kGlmFamily{add_tensors, cache_widths, latent_attention};

}  // namespace nybble
