#include "engine/drafter.h"

namespace nybble {
namespace {

/// The rows of `tensor`, of any type, that belong to the batch's outputs.
Tensor output_rows(Backend& backend, const Batch& batch, const Tensor& tensor) {
  if (!tensor || !batch.outputs) {
    return tensor;
  }
  Tensor rows = backend.empty(tensor.dtype(), {batch.outputs.size(), tensor.cols()});
  backend.gather_rows(tensor, batch.outputs, rows);
  return rows;
}

/// At temperature zero, the other options have no effect.
Sampling greedy(Backend& backend, int64_t rows) {
  const Tensor zeros = backend.empty(DType::f32, {1, rows});
  backend.zero(zeros);
  return {zeros, zeros.with_dtype(DType::i32), zeros, zeros, zeros};
}

}  // namespace

Tensor Drafter::propose(const Context& ctx, const Batch& first, const Tensor& hidden,
                        std::span<const Batch> later, std::span<const Sampling> draws) const {
  Backend& backend = *ctx.backend;
  const Model& model = layer_.model();
  const int64_t steps = std::ssize(later) + 1;
  require(draws.empty() || std::ssize(draws) == steps, "propose: ", draws.size(), " draws for ",
          steps, " steps");

  Tensor first_selection;
  Var states = layer_.forward(ctx, first, {hidden}, first.layout.positions, first_selection);
  const int64_t count = states.rows();
  Tensor drafts = backend.empty(DType::i32, {steps, count});
  if (count == 0) {
    return drafts;
  }
  const auto draw = [&](int64_t step, const Tensor& tokens) {
    backend.sample(model.logits(ctx, states, nullptr).value,
                   draws.empty() ? greedy(backend, count) : draws[step], tokens);
  };

  // With a shared selection, every step sees the keys that the first saw, and none of a draft.
  const std::optional<IndexerConfig>& indexer = model.config().indexer;
  const bool shares = indexer && indexer->shared_by_drafts && !later.empty();
  const Tensor shared_selection = shares ? output_rows(backend, first, first_selection) : Tensor();
  const Tensor last_verified =
      shares ? output_rows(backend, first, first.layout.positions.with_cols(1)) : Tensor();

  draw(0, drafts.row_range(0, 1));
  for (int64_t step = 1; step < steps; ++step) {
    Batch batch = later[step - 1];
    require(batch.tokens.size() == count && !batch.outputs, "propose: a step of ",
            batch.tokens.size(), " tokens does not continue ", count, " drafts");
    const Tensor positions = batch.layout.positions;
    batch.tokens = drafts.row_range(step - 1, 1);
    if (shares) {
      batch.layout.positions = last_verified.with_cols(count);
    }
    Tensor selection = shared_selection;
    states = layer_.forward(ctx, batch, states, positions, selection);
    draw(step, drafts.row_range(step, 1));
  }
  return drafts;
}

}  // namespace nybble
