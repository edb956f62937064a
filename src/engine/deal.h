#pragma once

#include <span>
#include <vector>

#include "engine/packs.h"

namespace nybble {

/// Examples divided among a model's replicas, so that each has about as many tokens. Every rank
/// makes the same deal, and calls its methods in the same order.
class Deal {
 public:
  /// The model and the examples must outlive it.
  Deal(const Model& model, std::span<const Example> examples, int64_t batch_tokens);

  /// This replica's. All have equally many, so the last ones may be empty.
  const std::vector<Pack>& packs() const { return packs_[replicas_->rank()]; }

  /// From the log-probabilities and then the entropies of this replica's pack `index`, calls
  /// `visit` on the examples of every replica's. Returns the derivatives that it wrote for this
  /// one.
  std::vector<float> visit(size_t index, const std::vector<float>& figures,
                           const ScoreCallback& visit) const;

  /// From a value for each target of this replica's packs to one for each of the examples'.
  template <typename T>
  std::vector<T> collect(const std::vector<T>& own) const {
    const std::vector<T> dealt = replicas_->all_gather_values(own);
    const std::vector<size_t> places = target_places();
    std::vector<T> ordered(dealt.size());
    for (size_t index = 0; index < dealt.size(); ++index) {
      ordered[places[index]] = dealt[index];
    }
    return ordered;
  }

 private:
  std::vector<size_t> target_places() const;

  const Communicator* replicas_;
  std::span<const Example> examples_;
  std::vector<std::vector<Pack>> packs_;  ///< by replica
};

}  // namespace nybble
