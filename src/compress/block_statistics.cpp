#include "compress/block_statistics.h"

#include <nlohmann/json.hpp>

namespace nybble {

std::string observed_layer(const FusedSet& set) {
  // The indexer's queries are made only for long sequences, and from the input of the attention's.
  const std::string& name = set.front()->spec->name;
  return name == "self_attn.indexer.wq_b" ? "self_attn.q_b_proj" : name;
}

Json BlockStatistics::plan(std::span<const FusedSet> sets, std::span<const FusedSet> rounded,
                           int64_t span) {
  Json inputs = Json::object();
  const auto watch = [&](std::span<const FusedSet> some, int64_t their_span) {
    for (const FusedSet& set : some) {
      const TensorSpec& spec = *set.front()->spec;
      inputs.emplace(observed_layer(set), Json::array({spec.count, spec.shape.cols, their_span}));
    }
  };
  watch(rounded, span);
  watch(sets, 0);
  return inputs;
}

BlockStatistics::BlockStatistics(Backend& backend, const Json& plan) {
  for (const auto& [name, sizes] : plan.items()) {
    const auto [experts, width, span] = sizes.get<std::array<int64_t, 3>>();
    inputs_.try_emplace(name, backend, experts, width, span);
  }
}

void BlockStatistics::measure(LayerPass& pass, const Communicator& ranks) {
  if (pass.finished()) {
    pass.for_each_batch([&](const PassBatch& batch) {
      const Context ctx = pass.model().context();
      input(ctx, pass.layer(), kHeadName, pass.model().final_norm(ctx, {batch.hidden}).value, {});
    });
  } else {
    pass.run(this);
  }
  for (auto& [name, statistics] : inputs_) {
    statistics.add_ranks(ranks);
  }
}

void BlockStatistics::input(const Context& ctx, size_t /*block*/, std::string_view module,
                            const Tensor& x, const Grouping& grouping) {
  if (const auto found = inputs_.find(module); found != inputs_.end()) {
    found->second.add(ctx, x, grouping);
  }
}

}  // namespace nybble
