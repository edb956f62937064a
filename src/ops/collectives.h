#pragma once

// Operations that move values between ranks. Each one's gradient rule is its transpose.
//
// So where several ranks hold the same value, each has a part of its gradient, and the gradient is
// their sum. That holds for parameters too: see Placement::copies. In a group of one, each
// operation returns its argument.

#include <functional>
#include <vector>

#include "autograd/tape.h"
#include "comm/layout.h"

namespace nybble {

/// A batch's rows, of which each rank of a group has an even run.
class RowShares {
 public:
  /// Those of a rank that shares them with no other.
  explicit RowShares(int64_t rows) : rows_(rows) {}
  /// The group must outlive it, and any tape that it records on.
  RowShares(const Communicator& group, int64_t rows) : group_(&group), rows_(rows) {}

  bool alone() const { return group_ == nullptr || group_->size() == 1; }
  Interval own() const {
    return alone() ? Interval{0, rows_} : even_part(rows_, group_->size(), group_->rank());
  }

  /// This rank's rows of a value that it has whole. Nothing is sent.
  Var own(const Context& ctx, const Var& x) const;
  /// All rows, from each rank's own.
  Var all(const Context& ctx, const Var& x) const;
  /// This rank's rows of the sum of every rank's x, added in rank order.
  Var sum(const Context& ctx, const Var& x) const;

  /// From all rows of this rank's heads to this rank's rows of all heads.
  Var with_all_heads(const Context& ctx, const Var& x) const;
  /// And back.
  Var with_own_heads(const Context& ctx, const Var& x) const;

 private:
  std::vector<int64_t> counts() const { return even_counts(rows_, group_->size()); }
  Tensor join_heads(Backend& backend, const Tensor& x) const;
  Tensor part_heads(Backend& backend, const Tensor& x) const;

  const Communicator* group_ = nullptr;
  int64_t rows_;
};

/// The ranks' columns side by side, where rank r has widths[r]. This ends the sharded pass: every
/// rank is to give the result its whole gradient, and not a part.
Var all_columns(const Context& ctx, const Communicator& group, const Var& x,
                const std::vector<int64_t>& widths);

/// Finishes an exchange. Call it once.
using PendingVar = std::function<Var()>;

/// Communicator::start_all_to_all. Gradients travel beside the same work that the rows do.
PendingVar start_all_to_all(const Context& ctx, const Communicator& group, const Var& x,
                            const std::vector<int64_t>& sent, const std::vector<int64_t>& received);

}  // namespace nybble
