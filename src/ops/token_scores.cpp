#include "ops/token_scores.h"

#include <algorithm>
#include <numeric>

namespace nybble {
namespace {

struct Chunk {
  int64_t begin = 0;
  int64_t count = 0;

  Tensor of_rows(const Tensor& matrix) const { return matrix.row_range(begin, count); }
  Tensor of_row(const Tensor& row) const {
    return row ? of_rows(row.with_cols(1)).with_cols(count) : Tensor();
  }
};

/// One call's rows, and the figures that are known of them.
class Scoring {
 public:
  Scoring(const Context& ctx, const Tensor& hidden, const FusedHead& head)
      : hidden_(hidden),
        head_(head),
        scores_(ctx.backend->empty(DType::f32, {2, hidden.rows()})),
        log_sum_exp_(ctx.backend->empty(DType::f32, {1, hidden.rows()})) {}

  const Tensor& scores() const { return scores_; }

  void score(const Context& ctx) const {
    for (const Chunk chunk : chunks()) {
      const Var logits = head_.logits(ctx.untaped(), {chunk.of_rows(hidden_)});
      ctx.backend->score_tokens(input(chunk, logits.value), figures(chunk));
    }
  }

  /// The hidden states' gradient. Unless they are `scored` already, it scores them on the way.
  Tensor gradient(const Context& ctx, const Tensor& dlogprobs, const Tensor& dentropies,
                  bool scored) const {
    Tensor dhidden = ctx.backend->empty_like(hidden_);
    for (const Chunk chunk : chunks()) {
      const auto seed = [&](const Tensor& logits) {
        if (!scored) {
          ctx.backend->score_tokens(input(chunk, logits), figures(chunk));
        }
        Tensor dlogits = ctx.empty(logits.shape());
        ctx.backend->score_tokens_gradient(input(chunk, logits), figures(chunk),
                                           chunk.of_row(dlogprobs), chunk.of_row(dentropies),
                                           dlogits);
        return dlogits;
      };
      const Var rows = Var::tracked(chunk.of_rows(hidden_));
      ctx.backend->convert(differentiate(ctx, head_.logits, rows, seed), chunk.of_rows(dhidden));
    }
    return dhidden;
  }

 private:
  std::vector<Chunk> chunks() const {
    const int64_t step = rows_scored_at_once(head_.vocabulary, hidden_.cols());
    std::vector<Chunk> chunks;
    for (int64_t begin = 0; begin < hidden_.rows(); begin += step) {
      chunks.push_back({begin, std::min(step, hidden_.rows() - begin)});
    }
    return chunks;
  }

  ScoredLogits input(Chunk chunk, const Tensor& logits) const {
    return {logits, chunk.of_row(head_.tokens), chunk.of_row(head_.temperatures)};
  }

  TokenScores figures(Chunk chunk) const {
    return {chunk.of_row(scores_.row_range(0, 1)), chunk.of_row(scores_.row_range(1, 1)),
            chunk.of_row(log_sum_exp_)};
  }

  Tensor hidden_;
  FusedHead head_;
  Tensor scores_;
  Tensor log_sum_exp_;
};

/// Each row of x times its own f32 factor: a mixture of one.
Tensor scaled_rows(Backend& backend, const Tensor& x, const Tensor& factors) {
  std::vector<int32_t> rows(x.rows());
  std::iota(rows.begin(), rows.end(), 0);
  Tensor y = backend.empty_like(x);
  backend.combine(x, backend.upload(rows).with_cols(1), factors.with_cols(1), y);
  return y;
}

}  // namespace

int64_t rows_scored_at_once(int64_t vocabulary, int64_t hidden) {
  constexpr int64_t kLogits = int64_t{1} << 26;
  constexpr int64_t kTile = 128;
  return std::clamp<int64_t>(std::max(kLogits / vocabulary, hidden / 3) / kTile, 1, 32) * kTile;
}

Var score_hidden(const Context& ctx, const Var& hidden, const FusedHead& head) {
  require(head.tokens.size() == hidden.rows(), "score_hidden: ", head.tokens.size(), " tokens for ",
          hidden.rows(), " rows");
  const Scoring scoring(ctx, hidden.value, head);
  if (ctx.tape != nullptr && head.only_logprob_gradients) {
    const Tensor ones = ctx.backend->upload(std::vector(hidden.rows(), 1.0F));
    auto rule = [directions = scoring.gradient(ctx, ones, {}, false), dhidden = hidden.gradient](
                    const Context& ctx, const Tensor& dscores) {
      dhidden.add(*ctx.backend, scaled_rows(*ctx.backend, directions, dscores.row_range(0, 1)));
    };
    return ctx.result(scoring.scores(), true, std::move(rule));
  }

  scoring.score(ctx);
  auto rule = [scoring, dhidden = hidden.gradient](const Context& ctx, const Tensor& dscores) {
    dhidden.add(*ctx.backend,
                scoring.gradient(ctx, dscores.row_range(0, 1), dscores.row_range(1, 1), true));
  };
  return ctx.result(scoring.scores(), true, std::move(rule));
}

}  // namespace nybble
