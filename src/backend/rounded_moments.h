#pragma once

#include <bit>
#include <cstdint>

#include "core/random.h"

namespace nybble {

/// One element's Adam moments in bf16. Each goes to one of its two neighbours, with the chances
/// that keep its expectation: a variance changes by a thousandth a step, which the nearest would
/// lose.
struct RoundedMoments {
  uint16_t mean;
  uint16_t variance;

  static constexpr RoundedMoments of(float mean, float variance, uint64_t seed, int64_t index) {
    const uint64_t noise = random_bits(seed, index);
    const auto round = [](float value, uint64_t bits) {
      return static_cast<uint16_t>((std::bit_cast<uint32_t>(value) + (bits & 0xFFFFU)) >> 16);
    };
    return {round(mean, noise), round(variance, noise >> 16)};
  }
};

}  // namespace nybble
