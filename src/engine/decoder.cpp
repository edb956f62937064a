#include "engine/decoder.h"

#include <algorithm>

namespace nybble {
namespace {

// Each shape holds on to a step's working memory, which grows with its rows.
constexpr int64_t kKeptRows = 2048;
constexpr size_t kKeptShapes = 64;

}  // namespace

Tensor Decoder::logits(const Step& step, const Tensor& source) {
  Backend& backend = model_->backend();
  Kept& kept = find(step);
  kept.batch = step.pack(backend, *cache_, source, kept.batch.memory);
  if (!kept.pass) {
    if (speculator_ != nullptr) {
      kept.hidden = model_->context().empty({kept.rows, model_->config().hidden});
    }
    kept.pass = model_->repeatable([this, &kept, adapters = step.adapters(kept.batch)] {
      const Context ctx = model_->context();
      const Var hidden = model_->forward(ctx, kept.batch, adapters);
      if (kept.hidden) {
        ctx.backend->convert(hidden.value, kept.hidden);
      }
      return model_->logits(ctx, hidden, adapters).value;
    });
  }
  return kept.pass();
}

Tensor Decoder::drafts(std::span<const DraftSource> sources) {
  Kept& kept = shapes_.front();
  speculator_->pack(sources, kept.shape.max_keys, kept.draft_inputs);
  if (!kept.draft_pass) {
    kept.draft_pass = model_->repeatable(
        [this, &kept] { return speculator_->propose(kept.draft_inputs, kept.hidden); });
  }
  return kept.draft_pass();
}

void Decoder::forget(const Adapter* adapter) {
  shapes_.remove_if(
      [&](const Kept& kept) { return std::ranges::count(kept.shape.adapters, adapter) > 0; });
}

Decoder::Kept& Decoder::find(const Step& step) {
  const auto found = std::ranges::find(shapes_, step.shape(), &Kept::shape);
  if (found != shapes_.end()) {
    shapes_.splice(shapes_.begin(), shapes_, found);
    return shapes_.front();
  }
  int64_t rows = step.draws();
  for (const Kept& kept : shapes_) {
    rows += kept.rows;
  }
  while (!shapes_.empty() && (rows > kKeptRows || shapes_.size() >= kKeptShapes)) {
    rows -= shapes_.back().rows;
    shapes_.pop_back();
  }
  return shapes_.emplace_front(Kept{step.shape(), step.draws()});
}

}  // namespace nybble
