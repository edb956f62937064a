#include "plan/footprint.h"

#include <algorithm>
#include <utility>

namespace nybble::plan {
namespace {

constexpr int64_t kValue = size_of(DType::bf16);
constexpr int64_t kWide = size_of(DType::f32);
constexpr int64_t kMiB = int64_t{1} << 20;

int64_t when(bool condition, int64_t bytes) {
  return condition ? bytes : 0;
}

/// What a rank sends of `bytes` that are spread evenly over a group.
int64_t sent(int64_t bytes, int64_t group) {
  return bytes - bytes / group;
}

/// Sizes of bf16 tensors: with all of a batch's rows, or a rank's own run of them.
struct Rows {
  int64_t count = 0;
  int64_t group = 1;

  int64_t all(int64_t width) const { return count * width * kValue; }
  int64_t own(int64_t width) const { return ceil_div(count, group) * width * kValue; }
};

/// docs/internals/cuda.md lists these.
int64_t attention_gradient_scratch(const ModelConfig& config, const Pass& pass, const Gpu& gpu,
                                   int64_t key_width) {
  const int64_t keys = pass.rows() * key_width;
  if (!has_hopper_attention(config, gpu)) {
    return when(gpu.bytes > 0, 8 * keys);
  }
  const int64_t seen = config.indexer ? std::min(pass.keys(), config.indexer->top_k) : pass.keys();
  const int64_t records = 2 * pass.rows() * seen * config.heads * kValue;
  return std::min(records, 680 * kMiB) + 9 * keys;
}

Footprint latent_footprint(const Share& share, size_t layer, const Pass& pass, const Gpu& gpu) {
  const ModelConfig& config = share.config();
  const LatentConfig& mla = config.latent.value();
  const auto adapted = [&](std::string_view name) {
    return share.blocks()[layer].matrix(Role::attention, name).adapted();
  };
  const Rows rows{pass.rows(), share.layout().tp};
  const bool cut = rows.group > 1;
  const int64_t heads = config.heads / rows.group;
  const int64_t key_width = mla.key_rank + mla.rope_dim;

  const int64_t state = rows.own(config.hidden);
  const int64_t keys = rows.all(key_width);
  const int64_t low_queries = rows.all(mla.query_rank);
  const int64_t queries = rows.all(heads * (mla.nope_dim + mla.rope_dim));
  const int64_t plain = rows.all(heads * mla.nope_dim);
  const int64_t absorbed = rows.all(heads * key_width);
  const int64_t mixed = rows.all(heads * mla.key_rank);
  const int64_t values = rows.all(heads * mla.value_dim);
  const int64_t head_lows =
      rows.all(heads * share.blocks()[layer].matrix(Role::attention, "kv_b_proj").rank);
  const bool indexes = selects_keys(config, pass) && config.indexer->owners[layer];
  const int64_t index_queries = indexes ? rows.all(config.indexer->heads * config.indexer->dim) : 0;

  const int64_t absorbing = low_queries + index_queries + queries + plain + mixed + absorbed;
  const int64_t attending = absorbed + mixed + values + rows.all(config.hidden);
  const bool keeps_input = adapted("q_a_proj") || adapted("q_proj") || adapted("with_mqa");
  return {.forward = state + 2 * keys + std::max({absorbing, attending, when(cut, 3 * absorbed)}),
          .saved = when(keeps_input, state) + 2 * keys + rows.own(mla.query_rank) +
                   when(adapted("q_b_proj"), low_queries) + absorbed + mixed +
                   when(adapted("kv_b_proj"), plain + 2 * head_lows + when(cut, mixed)) +
                   when(adapted("o_proj"), values),
          .backward = 2 * state + std::max(mixed + absorbed, when(cut, 3 * mixed)) + keys +
                      attention_gradient_scratch(config, pass, gpu, key_width),
          .forward_traffic = 2 * state + 3 * plain + 2 * absorbed + 2 * mixed + values +
                             when(cut, 2 * (absorbed + mixed)),
          .backward_traffic = 6 * state + 2 * queries + 3 * plain + 2 * absorbed + 4 * mixed +
                              values + when(cut, 2 * (absorbed + mixed)),
          .tensor_exchange =
              sent(keys + low_queries + absorbed + mixed + rows.all(config.hidden), rows.group)};
}

Footprint grouped_footprint(const Share& share, size_t layer, const Pass& pass, const Gpu& gpu) {
  const ModelConfig& config = share.config();
  const auto matrix = [&](std::string_view name) -> const HeldMatrix& {
    return share.blocks()[layer].matrix(Role::attention, name);
  };
  const Rows rows{pass.rows(), share.layout().tp};
  const bool normed = config.grouped.value().head_norms;
  const int64_t key_width = matrix("k_proj").shape.rows;

  const int64_t state = rows.own(config.hidden);
  const int64_t input = rows.all(config.hidden);
  const int64_t queries = rows.all(matrix("q_proj").shape.rows);
  const int64_t keys = rows.all(key_width);
  const bool keeps_input =
      matrix("q_proj").adapted() || matrix("k_proj").adapted() || matrix("v_proj").adapted();
  return {.forward = state + input + 3 * (queries + keys),
          .saved = when(keeps_input, input) + when(normed, queries + keys) + 2 * (queries + keys),
          .backward = 2 * state + 2 * (queries + keys) +
                      attention_gradient_scratch(config, pass, gpu, 2 * key_width),
          .forward_traffic = 2 * state + (normed ? 4 : 2) * (queries + keys),
          .backward_traffic = 6 * state + (normed ? 7 : 4) * (queries + keys),
          .tensor_exchange = sent(2 * input, rows.group)};
}

/// A gated MLP's tensors between its products, of `bytes` each.
struct Gated {
  int64_t bytes = 0;
  bool keeps_input = false;
  bool keeps_product = false;

  int64_t saved() const { return 2 * bytes + when(keeps_product, bytes); }
  /// The gradients of the product and its two halves. The product itself has gone by then.
  int64_t backward() const { return 3 * bytes - when(keeps_product, bytes); }
};

Gated gated(const HeldBlock& block, Role role, int64_t rows) {
  const HeldMatrix& up = block.matrix(role, "up_proj");
  return {.bytes = rows * up.shape.rows * kValue,
          .keeps_input = up.adapted() || block.matrix(role, "gate_proj").adapted(),
          .keeps_product = block.matrix(role, "down_proj").adapted()};
}

Footprint dense_footprint(const Share& share, const HeldBlock& block, Rows rows) {
  const int64_t state = rows.own(share.config().hidden);
  const int64_t input = rows.all(share.config().hidden);
  const Gated mlp = gated(block, Role::dense_mlp, rows.count);
  return {.forward = 4 * state + input + mlp.bytes,
          .saved = state + when(mlp.keeps_input, input) + mlp.saved(),
          .backward = state + mlp.backward(),
          .forward_traffic = 7 * state,
          .backward_traffic = 6 * state + 5 * mlp.bytes,
          .tensor_exchange = sent(2 * input, rows.group)};
}

Footprint mixture_footprint(const Share& share, const HeldBlock& block, Rows rows) {
  const ModelConfig& config = share.config();
  const Layout& layout = share.layout();
  const bool spread = layout.tp * layout.ep * layout.etp > 1;
  const int64_t hosted = expert_rows(share, rows.count);
  const Gated shared = gated(block, Role::shared_expert, rows.count);
  const Gated routed = gated(block, Role::routed_expert, hosted);

  const int64_t state = rows.own(config.hidden);
  const int64_t input = when(shared.bytes > 0, rows.all(config.hidden));
  const int64_t logits = ceil_div(rows.count, rows.group) * config.mixture.experts * kWide;
  const int64_t choices = state * config.mixture.rule.top_k;
  const int64_t arrivals = when(spread, hosted * config.hidden * kValue);
  const bool keeps_input = shared.keeps_input || (routed.keeps_input && !spread);
  return {.forward = 3 * state + input + 2 * shared.bytes + logits +
                     std::max(routed.bytes + choices, 4 * arrivals),
          .saved = state + when(keeps_input, std::max(state, input)) + logits + shared.saved() +
                   routed.saved() + when(routed.keeps_input, arrivals) + choices,
          .backward = state + std::max({choices, routed.backward() - choices, 3 * arrivals}),
          .forward_traffic = 7 * state + 3 * shared.bytes + choices + 3 * arrivals,
          .backward_traffic = 8 * state + 5 * (shared.bytes + routed.bytes) + 3 * choices +
                              when(routed.keeps_input, 2 * choices) + 4 * arrivals,
          .tensor_exchange = sent(2 * input, rows.group),
          .expert_exchange = sent(2 * arrivals, layout.ep * layout.etp)};
}

}  // namespace

bool has_hopper_attention(const ModelConfig& config, const Gpu& gpu) {
  return gpu.hopper && config.latent && config.latent->key_rank == 512 &&
         config.latent->rope_dim == 64 && config.heads % 64 == 0;
}

bool selects_keys(const ModelConfig& config, const Pass& pass) {
  return config.indexer && pass.keys() > config.indexer->top_k;
}

int64_t mlp_rows(const ModelConfig& config, size_t layer, const Pass& pass) {
  return std::cmp_equal(layer + 1, config.layers) ? pass.output_rows() : pass.rows();
}

int64_t expert_rows(const Share& share, int64_t tokens) {
  const Layout& layout = share.layout();
  return ceil_div(tokens * share.config().mixture.rule.top_k * layout.etp, layout.tp);
}

Footprint attention_footprint(const Share& share, size_t layer, const Pass& pass, const Gpu& gpu) {
  return share.config().latent ? latent_footprint(share, layer, pass, gpu)
                               : grouped_footprint(share, layer, pass, gpu);
}

Footprint mlp_footprint(const Share& share, size_t layer, const Pass& pass) {
  const Rows rows{mlp_rows(share.config(), layer, pass), share.layout().tp};
  const HeldBlock& block = share.blocks()[layer];
  return share.config().mixture.layers[layer] ? mixture_footprint(share, block, rows)
                                              : dense_footprint(share, block, rows);
}

}  // namespace nybble::plan
