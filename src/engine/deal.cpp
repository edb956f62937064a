#include "engine/deal.h"

#include <algorithm>
#include <numeric>

namespace nybble {
namespace {

/// Longest first, each to the replica that has the fewest tokens so far.
std::vector<int> choose_replicas(std::span<const Example> examples, int replicas) {
  const auto rows = [&](size_t index) {
    return examples[index].targets.empty() ? 0 : examples[index].targets.back();
  };
  std::vector<size_t> order(examples.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), rows);

  std::vector<int> chosen(examples.size());
  std::vector<int64_t> loads(replicas);
  for (const size_t index : order) {
    const auto lightest = std::ranges::min_element(loads);
    chosen[index] = static_cast<int>(lightest - loads.begin());
    *lightest += rows(index);
  }
  return chosen;
}

}  // namespace

Deal::Deal(const Model& model, std::span<const Example> examples, int64_t batch_tokens)
    : replicas_(&model.shard().replicas), examples_(examples), packs_(replicas_->size()) {
  const std::vector<int> chosen = choose_replicas(examples, replicas_->size());
  size_t most = 0;
  for (size_t index = 0; index < examples.size(); ++index) {
    add_to_packs(packs_[chosen[index]], examples[index], index, batch_tokens);
    most = std::max(most, packs_[chosen[index]].size());
  }
  for (std::vector<Pack>& packs : packs_) {
    packs.resize(most);
  }
}

std::vector<float> Deal::visit(size_t index, const std::vector<float>& figures,
                               const ScoreCallback& visit) const {
  const std::vector<float> all = replicas_->all_gather_values(figures);
  std::span<const float> rest = all;
  std::vector<float> own;
  for (int replica = 0; replica < replicas_->size(); ++replica) {
    const Pack& pack = packs_[replica][index];
    const size_t count = pack.targets.size();
    std::vector<float> derivatives(2 * count);
    size_t offset = 0;
    for (const size_t member : pack.members) {
      const size_t size = examples_[member].targets.size();
      visit(member, {rest.subspan(offset, size), rest.subspan(count + offset, size)},
            {{&derivatives[offset], size}, {&derivatives[count + offset], size}});
      offset += size;
    }
    rest = rest.subspan(2 * count);
    if (replica == replicas_->rank()) {
      own = std::move(derivatives);
    }
  }
  return own;
}

std::vector<size_t> Deal::target_places() const {
  std::vector<size_t> firsts{0};
  for (const Example& example : examples_) {
    firsts.push_back(firsts.back() + example.targets.size());
  }
  std::vector<size_t> places;
  for (const std::vector<Pack>& packs : packs_) {
    for (const Pack& pack : packs) {
      for (const size_t member : pack.members) {
        for (size_t place = firsts[member]; place < firsts[member + 1]; ++place) {
          places.push_back(place);
        }
      }
    }
  }
  return places;
}

}  // namespace nybble
