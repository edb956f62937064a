// Llama, Qwen and Granite: grouped-query attention.

#include "models/family.h"
#include "ops/attention.h"
#include "ops/norm.h"
#include "ops/rope.h"

namespace nybble {
namespace {

enum CachePart : uint8_t { kKeys, kValues };

void add_tensors(const ModelConfig& config, size_t /*layer*/, TensorTable& table) {
  const GroupedConfig& gqa = config.grouped.value();
  const int64_t query_width = config.heads * gqa.head_dim;
  const int64_t key_width = gqa.key_heads * gqa.head_dim;
  BlockSpec& block = table.blocks.back();
  const auto add = [&](const char* name, Shape shape, Cut cut, bool biased) {
    block.add_linear({str("self_attn.", name), Role::attention, shape, 1, "", cut}, biased);
  };

  add("q_proj", {query_width, config.hidden}, Cut::rows(gqa.head_dim), gqa.qkv_bias);
  add("k_proj", {key_width, config.hidden}, Cut::rows(gqa.head_dim), gqa.qkv_bias);
  add("v_proj", {key_width, config.hidden}, Cut::rows(gqa.head_dim), gqa.qkv_bias);
  add("o_proj", {config.hidden, query_width}, Cut::cols(gqa.head_dim), gqa.output_bias);
  if (gqa.head_norms) {
    block.tensors.push_back({"self_attn.q_norm.weight", Role::gain, {1, gqa.head_dim}});
    block.tensors.push_back({"self_attn.k_norm.weight", Role::gain, {1, gqa.head_dim}});
  }
}

std::vector<int64_t> cache_widths(const ModelConfig& config, size_t /*layer*/) {
  const GroupedConfig& gqa = config.grouped.value();
  return {gqa.key_heads * gqa.head_dim, gqa.key_heads * gqa.head_dim};
}

Var grouped_attention(const Layer& layer, const Var& x, Tensor& /*selection*/) {
  const Context& ctx = layer.ctx;
  const ModelConfig& config = layer.config;
  const GroupedConfig& gqa = config.grouped.value();
  const auto positioned = [&](Var heads, const char* gain) {
    if (gqa.head_norms) {
      heads = rms_norm(ctx, heads, layer.modules.vector(gain), config.norm_epsilon);
    }
    return rope(ctx, heads, layer.angles, {.head_dim = gqa.head_dim});
  };

  const auto [q, k, v] = apply_each(
      ctx, layer.rows.all(ctx, x),
      {layer.modules.linear("self_attn.q_proj"), layer.modules.linear("self_attn.k_proj"),
       layer.modules.linear("self_attn.v_proj")});
  const Var queries = positioned(q, "self_attn.q_norm.weight");
  const Var keys = layer.remember(kKeys, positioned(k, "self_attn.k_norm.weight"));
  const Var values = layer.remember(kValues, v);
  const Var mixed = attend(ctx, queries, layer.recall(kKeys, keys), layer.recall(kValues, values),
                           {.layout = layer.batch.layout,
                            .heads = config.heads,
                            .key_heads = gqa.key_heads,
                            .key_dim = gqa.head_dim,
                            .value_dim = gqa.head_dim,
                            .scale = config.softmax_scale});
  const Linear output = layer.modules.linear("self_attn.o_proj");
  return layer.summed(output.scaled(config.attention_output_scale), mixed);
}

}  // namespace

const Family kLlamaFamily{add_tensors, cache_widths, grouped_attention};

}  // namespace nybble
