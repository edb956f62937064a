// glm_moe_dsa: multi-head latent attention over the keys that an indexer selects.

#include "models/family.h"
#include "ops/attention.h"
#include "ops/norm.h"
#include "ops/rearrange.h"
#include "ops/rope.h"

namespace nybble {
namespace {

enum CachePart : uint8_t { kLatents, kIndexerKeys };

constexpr float kIndexerNormEpsilon = 1e-6F;

void add_tensors(const ModelConfig& config, size_t layer, TensorTable& table) {
  const LatentConfig& mla = config.latent.value();
  const IndexerConfig& indexer = config.indexer.value();
  const int64_t hidden = config.hidden;
  const int64_t heads = config.heads;
  BlockSpec& block = table.blocks.back();
  const auto add = [&](const char* name, Role role, int64_t rows, int64_t cols) {
    block.tensors.push_back({str("self_attn.", name), role, {rows, cols}});
  };

  add("q_a_proj", Role::attention, mla.query_rank, hidden);
  add("q_a_layernorm.weight", Role::gain, 1, mla.query_rank);
  add("q_b_proj", Role::attention, heads * (mla.nope_dim + mla.rope_dim), mla.query_rank);
  add("kv_a_proj_with_mqa", Role::attention, mla.key_rank + mla.rope_dim, hidden);
  add("kv_a_layernorm.weight", Role::gain, 1, mla.key_rank);
  add("kv_b_proj", Role::attention, heads * (mla.nope_dim + mla.value_dim), mla.key_rank);
  add("o_proj", Role::attention, hidden, heads * mla.value_dim);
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
  const IndexerConfig& indexer = config.indexer.value();
  std::vector<int64_t> widths{mla.key_rank + mla.rope_dim};
  if (indexer.owners[layer]) {
    widths.push_back(indexer.dim);
  }
  return widths;
}

/// The keys that each token attends to; absent while no token can see more than top_k of them.
/// The published scores carry positive constant factors, which do not change the choice.
Tensor run_indexer(const Layer& layer, const Var& x, const Var& query_latent) {
  const IndexerConfig& indexer = layer.config.indexer.value();
  const Context ctx = layer.ctx.untaped();
  const Modules& modules = layer.modules;
  const Rotation rotation{.head_dim = indexer.dim, .interleaved = indexer.interleaved};

  const Var projected = modules.linear("self_attn.indexer.wk")(ctx, x);
  const Tensor normed =
      layer_norm(ctx, projected.value, modules.vector("self_attn.indexer.k_norm.weight"),
                 modules.vector("self_attn.indexer.k_norm.bias"), kIndexerNormEpsilon);
  const Var keys = layer.remember(kIndexerKeys, rope(ctx, {normed}, layer.angles, rotation));
  if (layer.batch.layout.max_keys <= indexer.top_k) {
    return {};
  }

  const Var queries = modules.linear("self_attn.indexer.wq_b")(ctx, query_latent);
  const Var weights = modules.linear("self_attn.indexer.weights_proj").to_f32(ctx, x);
  return select_keys(ctx,
                     {.queries = rope(ctx, queries, layer.angles, rotation).value,
                      .weights = weights.value,
                      .keys = keys.value,
                      .layout = layer.batch.layout},
                     indexer.top_k);
}

/// The absorbed form: queries move into the latent space, and keys and values never leave it.
/// Training uses it too, so that it gives the sampler's bits.
Var latent_attention(const Layer& layer, const Var& x, Tensor& selection) {
  const Context& ctx = layer.ctx;
  const LatentConfig& mla = layer.config.latent.value();
  const int64_t heads = layer.config.heads;
  const int64_t query_dim = mla.nope_dim + mla.rope_dim;
  const int64_t key_dim = mla.key_rank + mla.rope_dim;
  const auto norm = [&](const char* gain, const Var& latent) {
    return rms_norm(ctx, latent, layer.modules.vector(gain), mla.norm_epsilon);
  };
  const auto rotate = [&](const Var& parts) {
    return rope(ctx, parts, layer.angles,
                {.head_dim = mla.rope_dim, .interleaved = layer.config.rope.interleaved});
  };

  const Var query_latent =
      norm("self_attn.q_a_layernorm.weight", layer.linear("self_attn.q_a_proj", x));
  if (layer.config.indexer.value().owners[layer.index] && !selection) {
    selection = run_indexer(layer, x, query_latent);
  }

  const auto [key_latent, key_rotary] =
      split_columns(ctx, layer.linear("self_attn.kv_a_proj_with_mqa", x), mla.key_rank);
  const Var keys = layer.remember(
      kLatents,
      join_columns(ctx, norm("self_attn.kv_a_layernorm.weight", key_latent), rotate(key_rotary)));

  // Each head's rows of kv_b_proj are its key expansion, then its value expansion.
  const Linear expansion = layer.modules.linear("self_attn.kv_b_proj");
  const int64_t stride = mla.nope_dim + mla.value_dim;
  const HeadSplit key_rows{heads, stride, 0, mla.nope_dim};
  const HeadSplit value_rows{heads, stride, mla.nope_dim, mla.value_dim};

  const auto [query_plain, query_rotary] = split_columns(
      ctx, layer.linear("self_attn.q_b_proj", query_latent).with_cols(query_dim), mla.nope_dim);
  const Var absorbed =
      expansion.by_head_transposed(ctx, query_plain.with_cols(heads * mla.nope_dim), key_rows);
  const Var rotated = rotate(query_rotary.with_cols(heads * mla.rope_dim));
  const Var queries =
      join_columns(ctx, absorbed.with_cols(mla.key_rank), rotated.with_cols(mla.rope_dim));

  const Var mixed = attend(ctx, queries.with_cols(heads * key_dim), keys, {},
                           {.selection = selection,
                            .layout = layer.batch.layout,
                            .heads = heads,
                            .key_heads = 1,
                            .key_dim = key_dim,
                            .value_dim = mla.key_rank,
                            .scale = layer.config.softmax_scale});
  return layer.linear("self_attn.o_proj", expansion.by_head(ctx, mixed, value_rows));
}

}  // namespace

const Family kGlmFamily{add_tensors, cache_widths, latent_attention};

}  // namespace nybble
