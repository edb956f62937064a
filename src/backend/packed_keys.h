#pragma once

// A row of an FP8 KV cache: an E4M3 byte for each element, then a scale in f32, then padding to a
// multiple of 8 bytes. The scale is a power of two, so bf16 holds the decoded values exactly.

#include <algorithm>
#include <bit>
#include <cstdint>

namespace nybble {

/// In i32 words, for a width that is a multiple of 8.
constexpr int64_t packed_key_words(int64_t width) {
  return width / 4 + 2;
}

/// The scale that brings a row's largest magnitude into [128, 256), within E4M3's range.
constexpr float packed_key_scale(float largest) {
  const uint32_t exponent = std::clamp(std::bit_cast<uint32_t>(largest) >> 23, 32U, 254U);
  return std::bit_cast<float>((exponent - 7) << 23);
}

}  // namespace nybble
