#include "models/sharding.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <tuple>

#include "core/error.h"
#include "format/matrix.h"

namespace nybble {
namespace {

bool has_experts(const ModelConfig& config) {
  return std::ranges::count(config.mixture.layers, true) > 0;
}

int64_t expert_blocks(const ModelConfig& config) {
  return ceil_div(config.mixture.width, kNvfp4Block);
}

/// Why a layout with no zeros cannot work, if it cannot.
std::optional<std::string> obstacle(const ModelConfig& config, const Layout& layout, int ranks) {
  if (ranks % layout.fewest_ranks() != 0) {
    return str("it takes a multiple of ", layout.fewest_ranks(), " ranks");
  }
  if (config.heads % layout.tp != 0) {
    return str("--tp must divide the model's ", config.heads, " attention heads");
  }
  const int64_t key_heads = config.grouped ? config.grouped->key_heads : 1;
  if (key_heads % layout.tp != 0 && layout.tp % key_heads != 0) {
    return str("--tp must divide the model's ", key_heads, " key heads, or be a multiple of them");
  }
  if (layout.tp > config.vocabulary) {
    return str("--tp cannot be more than the vocabulary's ", config.vocabulary, " tokens");
  }
  if (!has_experts(config)) {
    return layout.ep * layout.etp == 1 ? std::nullopt : std::optional("the model has no experts");
  }
  if (layout.ep > config.mixture.experts) {
    return str("--ep cannot be more than a layer's ", config.mixture.experts, " experts");
  }
  if (layout.etp > expert_blocks(config)) {
    return str("--etp cuts experts between blocks of ", kNvfp4Block, ", and their width of ",
               config.mixture.width, " has ", expert_blocks(config));
  }
  return std::nullopt;
}

std::vector<int> divisors(int number) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) {
      found.push_back(divisor);
    }
  }
  return found;
}

Layout with_zeros_chosen(const ModelConfig& config, Layout layout) {
  // The largest share of what the other leaves of a tensor group.
  const auto choose = [&](int other, int64_t most) {
    const int left = has_experts(config) && layout.tp % other == 0 ? layout.tp / other : 1;
    const std::vector<int> choices = divisors(left);
    return *std::prev(std::ranges::upper_bound(choices, std::max<int64_t>(most, 1)));
  };
  if (layout.ep == 0) {
    layout.ep = choose(std::max(layout.etp, 1), config.mixture.experts);
  }
  if (layout.etp == 0) {
    layout.etp = choose(layout.ep, expert_blocks(config));
  }
  return layout;
}

/// Of those that work, the one that cuts the experts as finely as `wanted`, and then the rest.
Layout nearest_working(const ModelConfig& config, const Layout& wanted, int ranks) {
  const int tp = has_experts(config) ? wanted.tp : wanted.fewest_ranks();
  const auto distance = [&](const Layout& layout) {
    return std::tuple(std::abs(layout.ep * layout.etp - wanted.ep * wanted.etp),
                      std::abs(layout.tp - tp), std::abs(layout.etp - wanted.etp));
  };
  Layout best{1, 1, 1};
  for (const int tensor : divisors(ranks)) {
    for (const int ep : divisors(ranks)) {
      for (const int etp : divisors(ranks / ep)) {
        const Layout layout{tensor, ep, etp};
        if (distance(layout) < distance(best) && !obstacle(config, layout, ranks)) {
          best = layout;
        }
      }
    }
  }
  return best;
}

}  // namespace

Layout fit_layout(const ModelConfig& config, const Layout& wanted, int ranks) {
  require(wanted.fewest_ranks() > 0 && ranks > 0, "a job cannot have ", ranks, " ranks");
  const Layout layout = with_zeros_chosen(config, wanted);
  if (const auto reason = obstacle(config, layout, ranks)) {
    fail("the layout ", wanted, " cannot work on ", ranks,
         ranks == 1 ? " rank: " : " ranks: ", *reason, ". One that can is ",
         nearest_working(config, layout, ranks));
  }
  return layout;
}

ModelConfig held_config(ModelConfig config, const Layout& layout) {
  config.heads /= layout.tp;
  if (config.grouped) {
    config.grouped->key_heads = ceil_div(config.grouped->key_heads, layout.tp);
  }
  return config;
}

TensorTable placed(TensorTable table, const Shard& shard) {
  if (shard.alone()) {
    return table;
  }
  for (BlockSpec& block : table.blocks) {
    for (TensorSpec& tensor : block.tensors) {
      std::vector<Piece> pieces(shard.ranks.size());
      for (int rank = 0; rank < shard.ranks.size(); ++rank) {
        pieces[rank] = piece_of(tensor, shard.layout, rank);
      }
      tensor.placement =
          std::make_shared<Placement>(shard.ranks, tensor.count, tensor.shape, std::move(pieces));
    }
  }
  return table;
}

}  // namespace nybble
