#include "engine/decoder.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace nybble {
namespace {

/// Each holds on to a step's working memory.
constexpr size_t kKeptSteps = 4;

/// Four sizes to each power of two, which is one of them: an indexer's top_k is not passed early.
int64_t key_capacity(int64_t keys) {
  constexpr int64_t kFinest = 128;
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(keys)));
  const int64_t step = std::max(power / 4, kFinest);
  return ceil_div(keys, step) * step;
}

}  // namespace

Tensor Decoder::logits(std::span<const Segment> segments) {
  const int64_t keys = std::ranges::max(segments, {}, &Segment::first_position).first_position + 1;
  Step& step = find_step(std::ssize(segments), key_capacity(keys));
  std::vector<int32_t> outputs(segments.size());
  std::iota(outputs.begin(), outputs.end(), 0);
  step.batch =
      pack_batch(model_->backend(), segments, outputs, cache_, {step.max_keys, step.batch.memory});
  return step.pass();
}

Decoder::Step& Decoder::find_step(int64_t sequences, int64_t max_keys) {
  const auto found = std::ranges::find_if(steps_, [&](const Step& step) {
    return step.sequences == sequences && step.max_keys == max_keys;
  });
  if (found != steps_.end()) {
    steps_.splice(steps_.begin(), steps_, found);
    return steps_.front();
  }
  if (steps_.size() == kKeptSteps) {
    steps_.pop_back();
  }
  Step& step = steps_.emplace_front(Step{sequences, max_keys});
  step.pass = model_->backend().repeatable([this, &step] {
    const Context ctx = model_->context();
    return model_->logits(ctx, model_->forward(ctx, step.batch, adapter_), adapter_).value;
  });
  return step;
}

}  // namespace nybble
