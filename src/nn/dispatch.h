#pragma once

#include <vector>

#include "ops/collectives.h"
#include "ops/projection.h"
#include "ops/rearrange.h"

namespace nybble {

/// Takes tokens to the ranks that hold their experts, and the results back. A choice travels as a
/// row of its own, to each rank that has a part of its expert.
class Dispatch {
 public:
  /// Every rank of the expert group learns the others' counts, so the host waits for the device.
  Dispatch(Backend& backend, const Shard& shard, const ExpertOrder& order);

  /// From a row for each of this rank's tokens to the input of its experts.
  PendingVar send(const Context& ctx, const Var& x) const;
  /// The same for each token's i32 label, which may be absent.
  Tensor send_labels(Backend& backend, const Tensor& labels) const;

  /// Which of this rank's experts each row that has arrived goes to.
  const ExpertOrder& arrivals() const { return arrivals_; }

  /// From the outputs in that order to a row for each choice, in the order of the constructor's.
  PendingVar send_back(const Context& ctx, const Var& outputs) const;

 private:
  void plan_sending(Backend& backend, const Layout& layout, std::span<const int32_t> offsets);
  void plan_arrivals(Backend& backend, const std::vector<int32_t>& offsets, Interval experts);

  const Communicator* group_;
  std::vector<int64_t> sent_;
  std::vector<int64_t> received_;
  Repeats by_choice_;
  Repeats by_part_;  ///< absent if experts are whole
  ExpertOrder arrivals_;
};

}  // namespace nybble
