#include "engine/speculator.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/drafter.h"
#include "engine/sampler.h"

namespace nybble {

Speculator::Speculator(const Model& model, std::shared_ptr<const Drafter> drafter, int64_t steps,
                       KvCache::Size size, KvFormat format)
    : model_(&model),
      drafter_(std::move(drafter)),
      steps_(steps),
      cache_(model.backend(), model.context().activations, drafter_->cache_widths(), size, format) {
}

void Speculator::pack(std::span<const DraftSource> sources, int64_t max_keys,
                      Inputs& inputs) const {
  static constexpr Token kPlaceholder = 0;
  Backend& backend = model_->backend();
  std::vector<Segment> first;
  std::vector<int32_t> outputs;
  std::vector<Segment> later;
  std::vector<Draw> draws;
  int64_t rows = 0;
  for (const auto& [segment, next, last, sampling] : sources) {
    first.push_back({next, segment.first_position, segment.pages});
    if (last >= 0) {
      const int64_t position = segment.first_position + last;
      outputs.push_back(static_cast<int32_t>(rows + last));
      later.push_back({{&kPlaceholder, 1}, position, segment.pages});
      draws.push_back({sampling, position + 1});
      max_keys = std::max(max_keys, position + steps_);
    }
    rows += std::ssize(next);
  }
  inputs.first = pack_batch(backend, first, outputs, &cache_, {max_keys, inputs.first.memory});
  if (outputs.empty()) {
    return;
  }

  std::vector<int32_t> all(later.size());
  std::iota(all.begin(), all.end(), 0);
  inputs.later.resize(steps_ - 1);
  for (Batch& batch : inputs.later) {
    for (Segment& segment : later) {
      ++segment.first_position;
    }
    batch = pack_batch(backend, later, all, &cache_, {inputs.first.layout.max_keys, batch.memory});
  }

  // A draft is drawn with the random number that the model will use, so they agree more often.
  Parcel parcel;
  inputs.draws.resize(steps_);
  for (Sampling& sampling : inputs.draws) {
    for (Draw& draw : draws) {
      ++draw.position;
    }
    add_sampling(parcel, sampling, draws);
  }
  inputs.memory = parcel.send(backend, inputs.memory);
}

Tensor Speculator::propose(const Inputs& inputs, const Tensor& hidden) const {
  return drafter_->propose(model_->context(), inputs.first, hidden, inputs.later, inputs.draws);
}

}  // namespace nybble
