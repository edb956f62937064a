#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

#include "format/matrix.h"

namespace nybble {

constexpr float kE2m1Max = 6;
constexpr float kE4m3Max = 448;
constexpr float kE4m3Least = 0x1p-9F;
constexpr uint8_t kE4m3Nan = 0x7F;  ///< with either sign; the format has no infinity

inline constexpr std::array<float, 16> kE2m1Values = {0.0F,  0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                      -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

constexpr float e2m1_to_float(uint8_t code) {
  return kE2m1Values[code & 0xFU];
}

/// Rounds to nearest, ties to the even code, and saturates. A small negative value keeps its sign.
constexpr uint8_t float_to_e2m1(float value) {
  const auto size = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU);
  const int steps = int{size > 0.25F} + int{size >= 0.75F} + int{size > 1.25F} +
                    int{size >= 1.75F} + int{size > 2.5F} + int{size >= 3.5F} + int{size > 5};
  return static_cast<uint8_t>(steps + 8 * int{value < 0});
}

constexpr float e4m3_to_float(uint8_t bits) {
  const uint32_t size = bits & 0x7FU;
  if (size == kE4m3Nan) {
    return std::bit_cast<float>(0x7FC00000U);
  }
  const float value = size < 8 ? static_cast<float>(size) * kE4m3Least
                               : std::bit_cast<float>((size + (120U << 3)) << 20);
  return bits == size ? value : -value;
}

/// Rounds to nearest, ties to even, and saturates: only a NaN gives a NaN.
constexpr uint8_t float_to_e4m3(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 24) & 0x80U;
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) {
    return kE4m3Nan;
  }
  const uint32_t size = std::min(bits & 0x7FFFFFFFU, std::bit_cast<uint32_t>(kE4m3Max));
  if (std::bit_cast<float>(size) < 0x1p-6F) {
    // Next to 2^14, floats are spaced as E4M3's subnormals are, so the addition does the rounding.
    const auto sum = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0x1p14F);
    return static_cast<uint8_t>(sign | (sum & 0xFU));
  }
  const uint32_t rounded = (size + 0x7FFFFU + ((size >> 20) & 1U)) >> 20;
  return static_cast<uint8_t>(sign | (rounded - (120U << 3)));
}

std::string_view encoding_name(Encoding encoding);

/// Widens `count` rows from `begin` into `values`.
void decode_rows(const HostMatrix& matrix, int64_t begin, int64_t count, float* values);
std::vector<float> decode_matrix(const HostMatrix& matrix);

}  // namespace nybble
