#include "compress/scale_search.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "format/codecs.h"
#include "format/matrix.h"

namespace nybble {
namespace {

/// E4M3 codes from the starting one, which wins ties. Smaller scales clip the largest weight, and
/// larger ones move it from the coarse top of E2M1's range. Wider searches gain next to nothing.
constexpr int kSteps[] = {0, -1, -2, 1, 2, 3, 4, 5, 6};
constexpr int kLargestScale = 0x7E;

/// Blocks are searched side by side, so that every inner loop is one of vectors.
constexpr size_t kLanes = 32;
using Lanes = std::array<float, kLanes>;
using Magnitudes = std::array<Lanes, kNvfp4Block>;

/// The nearest E2M1 value. Adding a number whose last place is the grid's step does the rounding.
float nearest_on_grid(float magnitude) {
  // Bit patterns order as magnitudes do.
  constexpr int32_t kExponent = 0x7F800000;
  const auto bits = [](float value) { return std::bit_cast<int32_t>(value); };
  const int32_t clipped = std::min(bits(magnitude), bits(kE2m1Max));
  const int32_t power = std::max(clipped & kExponent, bits(1));
  const auto carrier = std::bit_cast<float>(power + (22 << 23));
  return (std::bit_cast<float>(clipped) + carrier) - carrier;
}

Lanes squared_errors(const Magnitudes& magnitudes, const Lanes& scales) {
  Lanes inverses{};
  std::ranges::transform(scales, inverses.begin(), [](float scale) { return 1 / scale; });
  Lanes sums{};
  for (const Lanes& place : magnitudes) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const float error =
          nearest_on_grid(place[lane] * inverses[lane]) * scales[lane] - place[lane];
      sums[lane] += error * error;
    }
  }
  return sums;
}

void search_together(const float* values, float global_scale, std::span<uint8_t> scales) {
  Magnitudes magnitudes{};
  std::array<int, kLanes> starts{};
  for (size_t lane = 0; lane < scales.size(); ++lane) {
    starts[lane] = scales[lane];
    for (size_t place = 0; place < magnitudes.size(); ++place) {
      magnitudes[place][lane] = std::abs(*values++) / global_scale;
    }
  }

  Lanes least{};
  least.fill(std::numeric_limits<float>::infinity());
  for (const int step : kSteps) {
    const auto code = [&](int start) {
      return static_cast<uint8_t>(std::clamp(start + step, 1, kLargestScale));
    };
    Lanes tried{};
    std::ranges::transform(starts, tried.begin(),
                           [&](int start) { return e4m3_to_float(code(start)); });
    const Lanes errors = squared_errors(magnitudes, tried);
    for (size_t lane = 0; lane < scales.size(); ++lane) {
      scales[lane] = errors[lane] < least[lane] ? code(starts[lane]) : scales[lane];
      least[lane] = std::min(least[lane], errors[lane]);
    }
  }
}

}  // namespace

void search_block_scales(std::span<const float> values, float global_scale,
                         std::span<uint8_t> scales) {
  for (size_t first = 0; first < scales.size(); first += kLanes) {
    search_together(&values[first * kNvfp4Block], global_scale,
                    scales.subspan(first, std::min(kLanes, scales.size() - first)));
  }
}

}  // namespace nybble
