#pragma once

#include <array>
#include <vector>

#include "comm/communicator.h"
#include "compress/feedback.h"
#include "ops/projection.h"

namespace nybble {

/// What the data shows of one linear layer's input, or of that of each expert in a stack.
class InputStatistics {
 public:
  /// Second moments are kept within spans of at most `span` columns, a multiple of 16, and within
  /// narrower ones if they would pass kMostMomentBytes. A span of zero keeps only the range.
  InputStatistics(Backend& backend, int64_t experts, int64_t width, int64_t span);

  static constexpr int64_t kMostMomentBytes = int64_t{3} << 30;

  void add(const Context& ctx, const Tensor& x, const Grouping& grouping);
  /// Makes them those of all that `ranks` have seen.
  void add_ranks(const Communicator& ranks);

  /// The tokens that each expert has seen.
  const std::vector<int64_t>& tokens() const { return tokens_; }
  int64_t span() const { return moments_.empty() ? 0 : moments_.front().cols(); }

  /// The largest magnitude, over all experts. It is not finite if any input was not.
  float largest() const { return largest_; }
  /// The magnitude that an input scale should cover: that one, with as much headroom as small
  /// inputs can spare.
  float limit() const;

  /// An expert's moments, ready for rounding. The fewer tokens it saw, the more they lean on those
  /// of all experts, or where each expert has an input of its own, on the identity.
  std::vector<SpanFactor> factors(int64_t expert, const FeedbackRounder& rounder,
                                  ThreadPool& threads);

 private:
  void add_range(const Tensor& x);
  std::vector<float> download(size_t span, int64_t expert) const;
  void pool();

  Backend& backend_;
  std::vector<int64_t> tokens_;
  std::vector<Tensor> moments_;  ///< by span: f32 [experts * span, span], sums over tokens
  bool shared_input_ = false;    ///< the experts read the same columns
  std::vector<std::vector<float>> pooled_;  ///< by span: the mean over all their tokens
  float largest_ = 0;
  std::array<int64_t, 256> rows_by_exponent_{};  ///< of their largest magnitudes
};

}  // namespace nybble
