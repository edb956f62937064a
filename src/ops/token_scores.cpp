#include "ops/token_scores.h"

#include <algorithm>

namespace nybble {
namespace {

/// Rows scored at once: about 256 MiB of logits, in whole tiles.
int64_t chunk_rows(int64_t vocabulary) {
  constexpr int64_t kLogits = int64_t{1} << 26;
  constexpr int64_t kTile = 128;
  return std::clamp<int64_t>(kLogits / vocabulary / kTile, 1, 32) * kTile;
}

struct Chunk {
  int64_t begin = 0;
  int64_t count = 0;

  Tensor of_row(const Tensor& row) const {
    return row.with_cols(1).row_range(begin, count).with_cols(count);
  }

  TokenScores of_scores(const Tensor& scores, const Tensor& log_sum_exp) const {
    return {of_row(scores.row_range(0, 1)), of_row(scores.row_range(1, 1)), of_row(log_sum_exp)};
  }

  ScoredLogits with_logits(const FusedHead& head, const Tensor& logits) const {
    return {logits, of_row(head.tokens), of_row(head.temperatures)};
  }
};

std::vector<Chunk> chunks_of(int64_t rows, int64_t vocabulary) {
  const int64_t step = chunk_rows(vocabulary);
  std::vector<Chunk> chunks;
  for (int64_t begin = 0; begin < rows; begin += step) {
    chunks.push_back({begin, std::min(step, rows - begin)});
  }
  return chunks;
}

}  // namespace

TokenScores score_logits(const Context& ctx, const ScoredLogits& input) {
  const auto row = [&] { return ctx.backend->empty(DType::f32, {1, input.logits.rows()}); };
  TokenScores scores{row(), row(), row()};
  ctx.backend->score_tokens(input, scores);
  return scores;
}

Var score_hidden(const Context& ctx, const Var& hidden, const FusedHead& head) {
  require(head.tokens.size() == hidden.rows(), "score_hidden: ", head.tokens.size(), " tokens for ",
          hidden.rows(), " rows");
  const Tensor scores = ctx.backend->empty(DType::f32, {2, hidden.rows()});
  const Tensor log_sum_exp = ctx.backend->empty(DType::f32, {1, hidden.rows()});
  for (const Chunk chunk : chunks_of(hidden.rows(), head.vocabulary)) {
    const Var logits =
        head.logits(ctx.untaped(), {hidden.value.row_range(chunk.begin, chunk.count)});
    ctx.backend->score_tokens(chunk.with_logits(head, logits.value),
                              chunk.of_scores(scores, log_sum_exp));
  }

  auto rule = [hidden, head, scores, log_sum_exp](const Context& ctx, const Tensor& dscores) {
    const Tensor dhidden = ctx.backend->empty_like(hidden.value);
    for (const Chunk chunk : chunks_of(hidden.rows(), head.vocabulary)) {
      const auto seed = [&](const Tensor& logits) {
        Tensor dlogits = ctx.empty(logits.shape());
        ctx.backend->score_tokens_gradient(
            chunk.with_logits(head, logits), chunk.of_scores(scores, log_sum_exp),
            chunk.of_row(dscores.row_range(0, 1)), chunk.of_row(dscores.row_range(1, 1)), dlogits);
        return dlogits;
      };
      const Var rows = Var::tracked(hidden.value.row_range(chunk.begin, chunk.count));
      ctx.backend->convert(differentiate(ctx, head.logits, rows, seed),
                           dhidden.row_range(chunk.begin, chunk.count));
    }
    hidden.gradient.add(*ctx.backend, dhidden);
  };
  return ctx.result(scores, true, std::move(rule));
}

}  // namespace nybble
