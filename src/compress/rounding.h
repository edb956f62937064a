#pragma once

#include <cstdint>
#include <vector>

#include "core/thread_pool.h"
#include "format/matrix.h"

namespace nybble {

/// The sums of squares behind a relative error.
struct RoundingError {
  double error = 0;
  double signal = 0;

  RoundingError& operator+=(const RoundingError& other);

  /// The norm of the error over the norm of the weights.
  double relative() const;
};

struct RoundedMatrix {
  std::vector<uint8_t> codes;         ///< [rows, cols / 2]
  std::vector<uint8_t> block_scales;  ///< [rows, cols / 16]
  RoundingError error;
};

/// The largest magnitude in `matrix`. It is not finite if any element is not.
float largest_magnitude(const HostMatrix& matrix, ThreadPool& threads);

/// The global scale that gives `largest` the top code and the top block scale.
float global_scale_for(float largest);

/// ModelOpt's default rounding, bit for bit: a block's largest weight sets its scale.
RoundedMatrix round_to_nvfp4(const HostMatrix& matrix, float global_scale, ThreadPool& threads);

}  // namespace nybble
