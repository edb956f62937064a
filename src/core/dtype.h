#pragma once

#include <bit>
#include <cstdint>
#include <iosfwd>

namespace nybble {

/// Element types of tensors in memory. Weights in files have more: see format/.
enum class DType : uint8_t { f32, bf16, i32 };

constexpr int64_t size_of(DType dtype) {
  return dtype == DType::bf16 ? 2 : 4;
}

std::ostream& operator<<(std::ostream& out, DType dtype);

constexpr float bf16_to_float(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

/// Rounds to nearest, ties to even. NaN stays NaN.
constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) {
    return static_cast<uint16_t>((bits >> 16) | 0x40U);
  }
  return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

constexpr float f16_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t shifted = (bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00U) == 0x7C00U) {
    return std::bit_cast<float>(sign | 0x7F800000U | shifted);
  }
  return std::bit_cast<float>(sign | shifted) * 0x1p112F;  // rebias; covers subnormals too
}

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace nybble
