#pragma once

// Loads, stores and functions that are written once, on top of lanes.h.

#include "backend/cpu/kernels.h"
#include "backend/cpu/vector/lanes.h"

namespace nybble::cpu::NYBBLE_ISA {

constexpr float kInfinity = __builtin_inff();

NYBBLE_INLINE int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}

NYBBLE_INLINE int64_t pieces_of(int64_t total, int64_t size) {
  return (total + size - 1) / size;
}

NYBBLE_INLINE uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

/// Into the L2 cache. An address and not a pointer, since it may lie past a weight's end.
NYBBLE_INLINE void prefetch(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

/// Keeps the compiler from dropping the work that made x.
NYBBLE_INLINE void consume(Vec x) {
  asm volatile("" : : "m"(x));
}

/// Calls body(first, lanes) on each vector of [0, count). Only the last may be short.
template <typename Body>
[[gnu::flatten]] NYBBLE_INLINE void for_lanes(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    body(first, kLanes);
  }
  if (first < count) {
    body(first, count - first);
  }
}

/// The first `lanes` of x, then `rest`.
NYBBLE_INLINE Vec keep(Vec x, int64_t lanes, float rest = 0) {
  if (lanes >= kLanes) {
    return x;
  }
  return lane_numbers() < static_cast<int32_t>(lanes) ? x : splat(rest);
}

// Short loads give zero in the other lanes.

NYBBLE_INLINE Vec load_f32(const void* from, int64_t lanes = kLanes) {
  return lanes == kLanes ? read<Vec>(from) : read_bytes<Vec>(from, 4 * lanes);
}

NYBBLE_INLINE Words load_halves(const void* from, int64_t lanes) {
  return widen(lanes == kLanes ? read<Halves>(from) : read_bytes<Halves>(from, 2 * lanes));
}

NYBBLE_INLINE void store_f32(float* to, Vec x, int64_t lanes = kLanes) {
  if (lanes == kLanes) {
    write(to, x);
  } else {
    write_bytes(to, x, 4 * lanes);
  }
}

/// Rounds as float_to_bf16 does.
NYBBLE_INLINE void store_bf16(uint16_t* to, Vec x, int64_t lanes) {
  const auto bits = as<Words>(x);
  const Words high = bits >> 16;
  const Words rounded = (bits + 0x7FFFU + (high & 1U)) >> 16;
  const Halves halves =
      narrow(x == x ? rounded : high | 0x40U);  // NOLINT(misc-redundant-expression)
  if (lanes == kLanes) {
    write(to, halves);
  } else {
    write_bytes(to, halves, 2 * lanes);
  }
}

/// One row of activations.
class Row {
 public:
  NYBBLE_INLINE explicit Row(const Rows& rows, int64_t row = 0)
      : data_(static_cast<std::byte*>(rows.data) + row * rows.stride * (rows.bf16 ? 2 : 4)),
        bf16_(rows.bf16) {}

  NYBBLE_INLINE Vec load(int64_t col, int64_t lanes) const {
    if (bf16_) {
      return as<Vec>(load_halves(data_ + 2 * col, lanes) << 16);
    }
    return load_f32(data_ + 4 * col, lanes);
  }

  NYBBLE_INLINE void store(int64_t col, int64_t lanes, Vec x) const {
    if (bf16_) {
      store_bf16(reinterpret_cast<uint16_t*>(data_) + col, x, lanes);
    } else {
      store_f32(reinterpret_cast<float*>(data_) + col, x, lanes);
    }
  }

 private:
  std::byte* data_;
  bool bf16_;
};

/// Calls `body` on a copy of `rows` whose type the compiler knows, so that loops do not test it.
template <typename Body>
[[gnu::flatten]] NYBBLE_INLINE void with_type(const Rows& rows, const Body& body) {
  if (rows.bf16) {
    body(Rows{rows.data, rows.stride, true});
  } else {
    body(Rows{rows.data, rows.stride, false});
  }
}

/// The larger, or b if either is NaN.
NYBBLE_INLINE Vec larger(Vec a, Vec b) {
  return a > b ? a : b;
}

/// e^x within about an ulp. Zero below e^-87, so that no subnormal comes out, and no more than
/// e^88. NaN stays NaN.
NYBBLE_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // leaves the biased exponent in the lowest bits
  constexpr float kLog2High = 0x1.62e4p-1F;    // few enough bits for an exact product
  constexpr float kLog2Low = 0x1.7f7d1cp-20F;

  const Vec bounded = splat(88) < x ? splat(88) : x;
  const Vec shifted = mul_add(bounded, splat(0x1.715476p0F), splat(kRounder));
  const Vec power = shifted - kRounder;
  const Vec rest = mul_add(power, splat(-kLog2Low), mul_add(power, splat(-kLog2High), bounded));

  // Taylor's series: |rest| <= ln(2) / 2, so the first term left out is below 2^-27.
  // The terms are paired up, which shortens the chain of dependent operations.
  const Vec square = rest * rest;
  const Vec second = mul_add(rest, splat(1.0F / 6), splat(0.5F));
  const Vec fourth = mul_add(rest, splat(1.0F / 120), splat(1.0F / 24));
  const Vec sixth = mul_add(rest, splat(1.0F / 5040), splat(1.0F / 720));
  const Vec tail = mul_add(square * square, sixth, mul_add(square, fourth, second));
  const Vec whole = as<Vec>(as<Words>(shifted) << 23);
  return x < -87.0F ? Vec{} : mul_add(mul_add(square, tail, rest), whole, whole);
}

}  // namespace nybble::cpu::NYBBLE_ISA
