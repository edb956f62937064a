#pragma once

#include <span>
#include <vector>

#include "engine/request.h"

namespace nybble {

/// A token for each row of logits, and the log-probabilities that are wanted of that row. They lie
/// together on the device, so that the host waits for them once.
class ScoreSheet {
 public:
  struct Row {
    float temperature = 1;                    ///< positive
    const LogprobOptions* options = nullptr;  ///< optional
  };

  ScoreSheet(Backend& backend, std::span<const Row> rows, int64_t vocabulary);

  /// i32, for the caller to fill before `score`.
  Tensor tokens() const { return part(0, 1).with_cols(rows_); }

  /// Queues the scoring, and the copy to the host.
  void score(const Tensor& logits);
  /// Waits for that copy. What follows needs it.
  void wait();

  Token token(int64_t row) const { return words_[row]; }
  /// Adds the row to `scored`, or returns false if its logits made no distribution.
  bool append(int64_t row, const LogprobOptions& options, Scored& scored) const;

 private:
  /// The memory is a run of parts, each [rows, width]; `first` is the sum of the earlier widths.
  Tensor part(int64_t first, int64_t width) const;
  int32_t word(int64_t first, int64_t width, int64_t row, int64_t column) const;

  Backend* backend_;
  int64_t rows_;
  int64_t top_ = 0;  ///< the most that a row wants, as is the next
  int64_t chosen_ = 0;
  Tensor temperatures_;
  Tensor chosen_tokens_;
  Tensor memory_;
  Backend::PendingRead read_;
  std::vector<int32_t> words_;
};

}  // namespace nybble
