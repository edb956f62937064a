#include "ops/collectives.h"

#include <memory>
#include <numeric>
#include <utility>

#include "ops/rearrange.h"

namespace nybble {
namespace {

/// The result `y` of a linear map of x, whose transpose is `transposed`.
template <typename Transposed>
Var linear_result(const Context& ctx, const Var& x, const Tensor& y, Transposed transposed) {
  auto rule = [dx = x.gradient, transposed](const Context& ctx, const Tensor& dy) {
    dx.add(*ctx.backend, transposed(*ctx.backend, dy));
  };
  return ctx.result(y, bool{x.gradient}, std::move(rule));
}

/// `blocks` holds matrices of `rows` rows and the given widths, one after the other.
Tensor side_by_side(Backend& backend, const Tensor& blocks, int64_t rows,
                    const std::vector<int64_t>& widths) {
  Tensor y = backend.empty(blocks.dtype(), {rows, std::reduce(widths.begin(), widths.end())});
  int64_t first = 0;
  for (const int64_t width : widths) {
    const Tensor block = blocks.with_cols(1).row_range(first * rows, width * rows);
    backend.copy_columns(block.with_cols(width), 0, width, y, first);
    first += width;
  }
  return y;
}

}  // namespace

Var RowShares::own(const Context& ctx, const Var& x) const {
  return alone() ? x : row_range(ctx, x, own().begin, own().count);
}

Var RowShares::all(const Context& ctx, const Var& x) const {
  if (alone()) {
    return x;
  }
  return linear_result(ctx, x, group_->all_gather(x.value, counts()),
                       [rows = *this](Backend&, const Tensor& dy) {
                         return rows.group_->sum_scatter(dy, rows.counts());
                       });
}

Var RowShares::sum(const Context& ctx, const Var& x) const {
  if (alone()) {
    return x;
  }
  return linear_result(ctx, x, group_->sum_scatter(x.value, counts()),
                       [rows = *this](Backend&, const Tensor& dy) {
                         return rows.group_->all_gather(dy, rows.counts());
                       });
}

Var RowShares::with_all_heads(const Context& ctx, const Var& x) const {
  if (alone()) {
    return x;
  }
  return linear_result(
      ctx, x, join_heads(*ctx.backend, x.value),
      [rows = *this](Backend& backend, const Tensor& dy) { return rows.part_heads(backend, dy); });
}

Var RowShares::with_own_heads(const Context& ctx, const Var& x) const {
  if (alone()) {
    return x;
  }
  return linear_result(
      ctx, x, part_heads(*ctx.backend, x.value),
      [rows = *this](Backend& backend, const Tensor& dy) { return rows.join_heads(backend, dy); });
}

Tensor RowShares::join_heads(Backend& backend, const Tensor& x) const {
  const int64_t rows = own().count;
  const Tensor blocks = group_->all_to_all(x, counts(), std::vector(group_->size(), rows));
  return side_by_side(backend, blocks, rows, std::vector(group_->size(), x.cols()));
}

Tensor RowShares::part_heads(Backend& backend, const Tensor& x) const {
  const int ranks = group_->size();
  const int64_t width = x.cols() / ranks;
  const Tensor blocks = backend.empty(x.dtype(), {ranks * x.rows(), width});
  for (int rank = 0; rank < ranks; ++rank) {
    backend.copy_columns(x, rank * width, width, blocks.row_range(rank * x.rows(), x.rows()), 0);
  }
  return group_->all_to_all(blocks, std::vector(ranks, x.rows()), counts());
}

Var all_columns(const Context& ctx, const Communicator& group, const Var& x,
                const std::vector<int64_t>& widths) {
  if (group.size() == 1) {
    return x;
  }
  std::vector<int64_t> elements = widths;
  for (int64_t& count : elements) {
    count *= x.rows();
  }
  const Tensor blocks = group.all_gather(x.value.with_cols(1), elements);
  const int64_t first = std::reduce(widths.begin(), widths.begin() + group.rank());
  return linear_result(ctx, x, side_by_side(*ctx.backend, blocks, x.rows(), widths),
                       [first, shape = x.value.shape()](Backend& backend, const Tensor& dy) {
                         Tensor dx = backend.empty(dy.dtype(), shape);
                         backend.copy_columns(dy, first, shape.cols, dx, 0);
                         return dx;
                       });
}

PendingVar start_all_to_all(const Context& ctx, const Communicator& group, const Var& x,
                            const std::vector<int64_t>& sent,
                            const std::vector<int64_t>& received) {
  const bool tracked = ctx.tape != nullptr && x.gradient;
  const auto returning = std::make_shared<Communicator::Pending>();
  if (tracked) {
    ctx.tape->record([backend = ctx.backend, returning, dx = x.gradient] {
      if (*returning) {
        dx.add(*backend, std::exchange(*returning, {})());
      }
    });
  }
  auto rule = [group, sent, received, returning](const Context&, const Tensor& dy) {
    *returning = group.start_all_to_all(dy, received, sent);
  };
  return
      [ctx, tracked, rule, arriving = group.start_all_to_all(x.value, sent, received)]() mutable {
        return ctx.result(std::exchange(arriving, {})(), tracked, rule);
      };
}

}  // namespace nybble
