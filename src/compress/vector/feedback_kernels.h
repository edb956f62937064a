#pragma once

// The inner loops of rounding with error feedback, compiled for each instruction set.
//
// A triangular matrix is stored in panels. Panel p holds its rows [16p, 16p + 16) up to the end of
// their diagonal tile, as [column][row], and follows panel p - 1.

#include <cstdint>

namespace nybble {

constexpr int64_t kPanel = 16;

/// Rows that are rounded side by side.
constexpr int64_t kFeedbackRows = 32;

constexpr int64_t panel_offset(int64_t panel) {
  return panel * (panel + 1) / 2 * kPanel * kPanel;
}

/// One span of columns of kFeedbackRows rows. Columns are in the order in which they are rounded.
struct FeedbackWork {
  int64_t blocks = 0;
  const float* feedback = nullptr;   ///< in panels: see SpanFactor
  const float* costs = nullptr;      ///< by column
  const int32_t* columns = nullptr;  ///< each one's place in the span
  /// [column][row], in units of the global scale. The weights, which become their errors.
  float* values = nullptr;
  /// Receives [block][3][row]: the low and the high word of the packed codes, and the E4M3 scale.
  uint32_t* rounded = nullptr;
};

struct FeedbackKernels {
  /// Replaces a symmetric matrix's lower triangle, in panels, with its Cholesky factor. Returns
  /// false if it is not positive definite.
  bool (*factor)(float* matrix, int64_t panels);
  void (*round)(const FeedbackWork& work);
};

namespace cpu::portable {
extern const FeedbackKernels kFeedbackKernels;
}
namespace cpu::avx2 {
extern const FeedbackKernels kFeedbackKernels;
}
namespace cpu::avx512 {
extern const FeedbackKernels kFeedbackKernels;
}

}  // namespace nybble
