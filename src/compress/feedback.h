#pragma once

// Rounding for the least error in a layer's outputs: GPTQ, with a search for each block's scale.

#include <span>
#include <string>
#include <vector>

#include "compress/rounding.h"
#include "compress/vector/feedback_kernels.h"

namespace nybble {

/// The second moments H of a span of a layer's input columns, as rounding needs them. With the
/// errors e of a row in the order of `columns`, eᵀ H e is the sum over j of
/// costs[j] * (e[j] + the sum over i < j of feedback[j][i] * e[i])².
struct SpanFactor {
  std::vector<int32_t> columns;  ///< whole blocks; those with the largest inputs come first
  std::vector<float> feedback;   ///< in panels
  std::vector<float> costs;
};

class FeedbackRounder {
 public:
  /// `instruction_set` is one of cpu_instruction_sets(), or empty for the best.
  explicit FeedbackRounder(const std::string& instruction_set = "");

  /// `moments` is symmetric, finite and [width, width], for a multiple of 16. If it is too near
  /// singular, its diagonal is raised until it is not.
  SpanFactor factor(std::span<const float> moments, int64_t width) const;

  /// `spans` cover the matrix's columns from left to right. Errors feed back within each one.
  RoundedMatrix round(const HostMatrix& matrix, float global_scale,
                      std::span<const SpanFactor> spans, ThreadPool& threads) const;

 private:
  const FeedbackKernels* kernels_;
};

}  // namespace nybble
