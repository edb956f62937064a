#include "compress/block_statistics.h"

namespace nybble {

std::string observed_layer(const FusedSet& set) {
  // The indexer's queries are made only for long sequences, and from the input of the attention's.
  const std::string& name = set.front()->spec->name;
  return name == "self_attn.indexer.wq_b" ? "self_attn.q_b_proj" : name;
}

BlockStatistics::BlockStatistics(Backend& backend, std::span<const FusedSet> sets,
                                 std::span<const FusedSet> rounded, int64_t span) {
  const auto watch = [&](std::span<const FusedSet> some, int64_t their_span) {
    for (const FusedSet& set : some) {
      const TensorSpec& spec = *set.front()->spec;
      inputs_.try_emplace(observed_layer(set), backend, spec.count, spec.shape.cols, their_span);
    }
  };
  watch(rounded, span);
  watch(sets, 0);
}

void BlockStatistics::input(const Context& ctx, size_t /*block*/, std::string_view module,
                            const Tensor& x, const Grouping& grouping) {
  if (const auto found = inputs_.find(module); found != inputs_.end()) {
    found->second.add(ctx, x, grouping);
  }
}

}  // namespace nybble
