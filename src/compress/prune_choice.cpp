#include "compress/prune_choice.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/error.h"

namespace nybble {
namespace {

constexpr std::array<std::string_view, 3> kMethodNames = {"reap", "frequency", "random"};

}  // namespace

PruneMethod prune_method_named(const std::string& name) {
  const auto found = std::ranges::find(kMethodNames, name);
  require(found != kMethodNames.end(), "unknown method '", name,
          "': choose reap, frequency or random");
  return static_cast<PruneMethod>(found - kMethodNames.begin());
}

std::string name_of(PruneMethod method) {
  return std::string(kMethodNames.at(static_cast<size_t>(method)));
}

void check_keep(const MixtureConfig& mixture, int64_t keep) {
  require(std::ranges::count(mixture.layers, true) > 0,
          "this model has no routed experts to prune");
  const RouterRule& rule = mixture.rule;
  const std::string refusal = str("cannot keep ", keep, " experts: ");
  require(keep < mixture.experts, refusal, "the model has ", mixture.experts,
          " in a layer, so none would go");
  require(keep >= rule.top_k, refusal, "each token is routed to ", rule.top_k,
          " (num_experts_per_tok)");
  if (rule.groups == 1) {
    return;
  }
  // A group is scored by its two best experts.
  const int64_t least = rule.groups * std::max<int64_t>(2, ceil_div(rule.top_k, rule.kept_groups));
  require(keep >= least && keep % rule.groups == 0, refusal, "the router chooses ", rule.top_k,
          " from ", rule.kept_groups, " of ", rule.groups, " equal groups, so keep a multiple of ",
          rule.groups, " (n_group) that is at least ", least);
}

std::vector<int64_t> best_experts(std::span<const double> scores, int64_t keep, int64_t groups) {
  std::vector<int64_t> ranked(scores.size() / groups);
  std::vector<int64_t> kept;
  for (int64_t group = 0; group < groups; ++group) {
    std::iota(ranked.begin(), ranked.end(), group * std::ssize(ranked));
    std::ranges::stable_sort(ranked, std::greater(), [&](int64_t e) { return scores[e]; });
    kept.insert(kept.end(), ranked.begin(), ranked.begin() + keep / groups);
  }
  std::ranges::sort(kept);
  return kept;
}

}  // namespace nybble
