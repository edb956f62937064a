#pragma once

// Rounding to NVFP4, compiled once for each instruction set. All give the same bits.

#include <cstddef>
#include <cstdint>

#include "format/matrix.h"

namespace nybble::cpu {

/// Consecutive blocks of weights, and where their results go.
struct BlockRun {
  Encoding encoding = Encoding::f32;  ///< not NVFP4
  const std::byte* weights = nullptr;
  int64_t blocks = 0;
  float global_scale = 1;
  bool searches = false;
  uint8_t* codes = nullptr;
  uint8_t* block_scales = nullptr;
};

/// Of the errors and of the weights, in units of the global scale.
struct SquaredSums {
  double error = 0;
  double signal = 0;
};

struct RoundingKernels {
  /// The largest bit pattern without its sign. Patterns order as magnitudes do, with NaN on top.
  uint32_t (*largest_bits)(Encoding encoding, const std::byte* weights, int64_t count);
  SquaredSums (*round)(const BlockRun& run);
};

namespace portable {
extern const RoundingKernels kRounding;
}
namespace avx2 {
extern const RoundingKernels kRounding;
}
namespace avx512 {
extern const RoundingKernels kRounding;
}

}  // namespace nybble::cpu
