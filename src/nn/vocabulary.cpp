#include "nn/vocabulary.h"

#include <numeric>

#include "ops/collectives.h"

namespace nybble {

Vocabulary::Vocabulary(Backend& backend, const Shard& shard, const TensorSpec& embedding)
    : group_(shard.tensor) {
  if (group_.size() == 1) {
    return;
  }
  std::vector<int32_t> holders;
  for (int rank = 0; rank < group_.size(); ++rank) {
    counts_.push_back(piece_of(embedding, shard.layout, rank).rows.count);
    holders.insert(holders.end(), counts_.back(), rank);
  }
  const Interval own = embedding.held().rows;
  std::vector<int32_t> places(holders.size());
  std::iota(places.begin() + own.begin, places.begin() + own.end(), 0);
  holders_ = backend.upload(holders);
  places_ = backend.upload(places).with_cols(1);
}

/// Each rank has zeros for the others' words, so the sum is exact.
Var Vocabulary::embed(const Context& ctx, const Matrix& table, const Tensor& tokens) const {
  if (group_.size() == 1) {
    return nybble::embed(ctx, table, tokens);
  }
  const Tensor places = ctx.backend->empty(DType::i32, {tokens.size(), 1});
  ctx.backend->gather_rows(places_, tokens, places);
  const Var rows = nybble::embed(ctx, table, places);
  const int rank = group_.rank();
  ctx.backend->keep_rows(holders_, tokens, rank, rows.value);
  auto rule = [drows = rows.gradient, holders = holders_, tokens, rank](const Context& ctx,
                                                                        const Tensor& dy) {
    const Tensor kept = ctx.backend->empty_like(dy);
    ctx.backend->convert(dy, kept);
    ctx.backend->keep_rows(holders, tokens, rank, kept);
    drows.add(*ctx.backend, kept);
  };
  const Var own_words = ctx.result(rows.value, bool{rows.gradient}, std::move(rule));
  return RowShares(group_, tokens.size()).sum(ctx, own_words);
}

Var Vocabulary::all_logits(const Context& ctx, const Var& own) const {
  return all_columns(ctx, group_, own, counts_);
}

}  // namespace nybble
