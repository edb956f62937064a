#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/thread_pool.h"
#include "format/codecs.h"
#include "format/matrix.h"

namespace nybble {

/// The largest magnitude under a global scale of one.
constexpr float kNvfp4Range = kE2m1Max * kE4m3Max;

/// How block scales are chosen.
enum class Scales : uint8_t {
  search,    ///< for the least squared error
  modelopt,  ///< by each block's largest weight: ModelOpt's default, bit for bit
};

/// From "search" or "modelopt".
Scales scales_named(std::string_view name);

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

/// Matrices under one global scale.
struct RoundedSet {
  float global_scale = 1;
  std::vector<RoundedMatrix> matrices;
};

/// The largest magnitude in `matrix`. It is not finite if any element is not.
float largest_magnitude(const HostMatrix& matrix, ThreadPool& threads);

/// The global scale that gives `largest` the top code and the top block scale, or for a search
/// half of that block scale, to leave room above.
float global_scale_for(float largest, Scales scales);

/// The result is the same on any threads, and with any of `cpu_instruction_sets()`; the default is
/// the best of those.
RoundedMatrix round_to_nvfp4(const HostMatrix& matrix, float global_scale, Scales scales,
                             ThreadPool& threads, const std::string& instruction_set = "");

/// Rounds finite matrices under the global scale that their largest weight sets.
RoundedSet round_together(std::span<const HostMatrix> matrices, Scales scales, ThreadPool& threads);

}  // namespace nybble
