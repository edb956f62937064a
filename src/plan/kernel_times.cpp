#include "plan/kernel_times.h"

#include <algorithm>
#include <cmath>

#include "ops/token_scores.h"
#include "plan/footprint.h"

namespace nybble::plan {

namespace {

// Fitted on an H100, to the jobs that docs/figures/scale.md names.
constexpr ProductShares kHopper{.reading = 0.93, .bf16 = 0.87, .nvfp4 = 0.84, .indexer = 0.57};
constexpr ProductShares kPortable{.reading = 0.75, .bf16 = 0.41, .nvfp4 = 0.36, .indexer = 0.2};
constexpr AttentionShares kHopperLatent{.forward = 0.79, .backward = 0.68};
constexpr AttentionShares kPortableLatent{.forward = 0.2, .backward = 0.15};
constexpr AttentionShares kGrouped{.forward = 0.15, .backward = 0.05};
constexpr double kElementwise = 0.7;  // of the memory's rate

// Seconds that a layer's kernels lose in starting and ending, whatever their work.
constexpr double kLayerLatency = 45e-6;
constexpr double kAdapterLatency = 6e-6;  // for each adapted matrix

// An exchange among ranks. The host's part is fitted to `bench share`, and the link's is assumed.
constexpr double kExchangeLaunch = 60e-6;
constexpr double kExchangeLatency = 15e-6;

constexpr double kValue = size_of(DType::bf16);

AttentionShares attention_shares(const ModelConfig& config, const Gpu& gpu) {
  if (config.grouped) {
    return kGrouped;
  }
  return has_hopper_attention(config, gpu) ? kHopperLatent : kPortableLatent;
}

/// Pairs of a query and a key, if each query takes up to `most` keys.
double pairs(const Pass& pass, int64_t most) {
  const auto up_to = [most](int64_t keys) {
    const auto growing = static_cast<double>(std::min(keys, most));
    return growing * (growing + 1) / 2 + (keys - growing) * most;
  };
  return pass.sequences * (up_to(pass.keys()) - up_to(pass.cached));
}

/// Of the rank that has the most, as if every rank had as many. Latent attention is divided by
/// rows, and a sequence's last rows have the most keys.
double busiest_pairs(const Share& share, const Pass& pass, int64_t most) {
  const int64_t tp = share.layout().tp;
  if (!share.config().latent || pass.sequences >= tp || pass.tokens == 1) {
    return pairs(pass, most);
  }
  const int64_t own = ceil_div(pass.rows(), tp);
  return tp * pairs({.tokens = own, .cached = pass.keys() - own}, most);
}

/// One rank's part in attention.
struct Heads {
  double count = 0;
  double key_dim = 0;
  double value_dim = 0;
  double cache_width = 0;
  int64_t most_keys = 0;
};

Heads heads_of(const Share& share, const Pass& pass) {
  const ModelConfig& config = share.config();
  const int64_t tp = share.layout().tp;
  Heads heads{.count = static_cast<double>(config.heads) / tp,
              .most_keys = config.indexer ? config.indexer->top_k : pass.keys()};
  if (config.latent) {
    heads.value_dim = config.latent->key_rank;
    heads.key_dim = heads.value_dim + config.latent->rope_dim;
    heads.cache_width = heads.key_dim / std::min(tp, pass.sequences);
  } else {
    heads.key_dim = heads.value_dim = config.grouped->head_dim;
    heads.cache_width = 2 * heads.key_dim * ceil_div(config.grouped->key_heads, tp);
  }
  return heads;
}

/// A matrix that ranks do not cut takes only a rank's own rows.
bool takes_own_rows(const HeldMatrix& matrix) {
  return matrix.role == Role::router || matrix.name.ends_with("q_a_proj") ||
         matrix.name.ends_with("with_mqa") ||
         (matrix.role == Role::indexer && !matrix.name.ends_with("wq_b"));
}

}  // namespace

KernelTimes::KernelTimes(const Share& share, const Hardware& hardware)
    : share_(&share),
      hardware_(&hardware),
      products_(hardware.gpu.hopper ? kHopper : kPortable),
      attention_(attention_shares(share.config(), hardware.gpu)) {}

/// A kernel takes a little longer than the slower of its reading and its arithmetic, the more so
/// the closer they are.
Duration KernelTimes::kernel(double bytes, double flops, double flop_share) const {
  const double reading = bytes / (hardware_->gpu.memory_rate * products_.reading);
  const double arithmetic = flops / (hardware_->gpu.flop_rate * flop_share);
  return {reading > arithmetic ? Limit::device_memory : Limit::arithmetic,
          std::cbrt(std::pow(reading, 3) + std::pow(arithmetic, 3))};
}

Duration KernelTimes::traffic(double bytes) const {
  return {Limit::device_memory, bytes / (hardware_->gpu.memory_rate * kElementwise)};
}

Duration KernelTimes::exchanges(double count, double bytes, int64_t span) const {
  return Duration(Limit::launches, count * kExchangeLaunch) +
         Duration(Limit::peer_link, count * kExchangeLatency + bytes / hardware_->peer_rate(span));
}

double KernelTimes::experts_needed(size_t layer, const Pass& pass) const {
  const ModelConfig& config = share_->config();
  const Layout& layout = share_->layout();
  if (!config.mixture.layers[layer]) {
    return 0;
  }
  const double batches = std::max(static_cast<double>(layout.ep * layout.etp) / layout.tp, 1.0);
  const double chance = static_cast<double>(config.mixture.rule.top_k) / config.mixture.experts;
  return 1 - std::pow(1 - chance, batches * mlp_rows(config, layer, pass));
}

Duration KernelTimes::product(const HeldMatrix& matrix, int64_t rows, double needed) const {
  const auto sides = static_cast<double>(matrix.shape.rows + matrix.shape.cols);
  const double weights = matrix.bytes + kValue * matrix.adapter_values;
  constexpr double kHalfSpeedSide = 256;  // a narrow product spends more on filling and storing
  const auto side =
      static_cast<double>(std::max<int64_t>(std::min(matrix.shape.rows, matrix.shape.cols), 1));
  return kernel(needed * weights + rows * sides * kValue,
                2.0 * rows * (matrix.shape.size() + matrix.rank * sides),
                (matrix.nvfp4 ? products_.nvfp4 : products_.bf16) * side / (side + kHalfSpeedSide));
}

Duration KernelTimes::products(size_t layer, const Pass& pass, bool backward) const {
  const ModelConfig& config = share_->config();
  Duration total;
  for (const HeldMatrix& matrix : share_->blocks()[layer].matrices) {
    const bool indexes = matrix.role == Role::indexer;
    if (indexes && (backward || !(selects_keys(config, pass) || matrix.name.ends_with(".wk")))) {
      continue;
    }
    const bool routed = matrix.role == Role::routed_expert;
    int64_t rows =
        indexes || matrix.role == Role::attention ? pass.rows() : mlp_rows(config, layer, pass);
    if (routed) {
      rows = expert_rows(*share_, rows);
    } else if (takes_own_rows(matrix)) {
      rows = ceil_div(rows, share_->layout().tp);
    }
    total += product(matrix, rows, routed ? experts_needed(layer, pass) : 1);
    if (matrix.adapted()) {
      // The thin products read the input again; backwards also the output's gradient, twice, and
      // they add to the factors' f32 sums, at half of the usual rate.
      const Shape shape = matrix.shape;
      const double widths = backward ? shape.cols + 2 * shape.rows : shape.cols / 2;
      const double bytes = rows * widths * kValue;
      total += traffic(backward ? 2 * (bytes + 10.0 * matrix.adapter_values) : bytes);
      total += {Limit::launches, (backward ? 3 : 1) * kAdapterLatency};
    }
  }
  return total;
}

Duration KernelTimes::attention(size_t layer, const Pass& pass) const {
  const ModelConfig& config = share_->config();
  const Heads heads = heads_of(*share_, pass);
  const double keys = pass.sequences * std::min(pass.keys(), heads.most_keys);
  const double widths = heads.count * (heads.key_dim + heads.value_dim);
  Duration total =
      kernel((keys * heads.cache_width + pass.rows() * widths) * kValue,
             2 * busiest_pairs(*share_, pass, heads.most_keys) * widths, attention_.forward);
  if (selects_keys(config, pass) && config.indexer->owners[layer]) {
    const IndexerConfig& indexer = *config.indexer;
    const int64_t tp = share_->layout().tp;
    total +=
        kernel(kValue * ceil_div(pass.sequences, tp) * pass.keys() * indexer.dim,
               2 * busiest_pairs(*share_, pass, pass.keys()) * indexer.heads * indexer.dim / tp,
               products_.indexer);
  }
  return total;
}

/// Five products. On Hopper the two that give the keys' gradients take all keys, selected or not.
Duration KernelTimes::attention_gradient(const Pass& pass) const {
  const Heads heads = heads_of(*share_, pass);
  const double selected = busiest_pairs(*share_, pass, heads.most_keys);
  const double swept = has_hopper_attention(share_->config(), hardware_->gpu)
                           ? busiest_pairs(*share_, pass, pass.keys())
                           : selected;
  const double width = heads.key_dim + heads.value_dim;
  return kernel(2 * pass.rows() * heads.count * width * kValue,
                2 * heads.count * (selected * (width + heads.key_dim) + swept * width),
                attention_.backward);
}

Duration KernelTimes::between_products(size_t layer, const Pass& pass, bool backward) const {
  const Footprint attention = attention_footprint(*share_, layer, pass, hardware_->gpu);
  const Footprint mlp = mlp_footprint(*share_, layer, pass);
  Duration total = traffic(backward ? attention.backward_traffic + mlp.backward_traffic
                                    : attention.forward_traffic + mlp.forward_traffic);
  total += {Limit::launches, (backward ? 2 : 1) * kLayerLatency};

  const Layout& layout = share_->layout();
  if (layout.tp > 1) {
    total += exchanges(share_->config().latent ? 7 : 4,
                       attention.tensor_exchange + mlp.tensor_exchange, layout.tp);
  }
  if (mlp.expert_exchange > 0) {
    total += exchanges(3, mlp.expert_exchange, layout.ep * layout.etp);
  }
  return total;
}

Duration KernelTimes::forward(size_t layer, const Pass& pass) const {
  return products(layer, pass, false) + attention(layer, pass) +
         between_products(layer, pass, false);
}

Duration KernelTimes::backward(size_t layer, const Pass& pass) const {
  const auto attends = [](const HeldMatrix& matrix) {
    return matrix.role == Role::attention && matrix.adapted();
  };
  const Duration rest = products(layer, pass, true) + between_products(layer, pass, true);
  if (layer > share_->lowest_adapted() ||
      std::ranges::any_of(share_->blocks()[layer].matrices, attends)) {
    return rest + attention_gradient(pass);
  }
  return 0.5 * rest;  // the gradient ends in the MLP
}

Duration KernelTimes::sampling(int64_t rows) const {
  constexpr double kLogitBytes = 16;  // written, and read for the draw and its score
  return product(share_->head(), rows) + Duration(Limit::launches, kLayerLatency) +
         traffic(kLogitBytes * rows * share_->config().vocabulary);
}

Duration KernelTimes::scoring(int64_t rows) const {
  constexpr double kLogitBytes = 10;  // read for the score and the gradient, which is written
  const ModelConfig& config = share_->config();
  const int64_t chunks = ceil_div(rows, rows_scored_at_once(config.vocabulary, config.hidden));
  const double logits = static_cast<double>(rows) * config.vocabulary;
  Duration total = 2.0 * chunks * product(share_->head(), ceil_div(rows, chunks)) +
                   traffic(kLogitBytes * logits);
  if (const int tp = share_->layout().tp; tp > 1) {
    total += {Limit::peer_link, logits * size_of(DType::f32) / hardware_->peer_rate(tp)};
  }
  return total;
}

}  // namespace nybble::plan
