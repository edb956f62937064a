#pragma once

// The vector layer: the compiler's vector types, and the few operations that need intrinsics.
// The build sets NYBBLE_ISA, the namespace, and NYBBLE_LANES: 16 is AVX-512, 8 AVX2, 4 portable.

#include <cstddef>
#include <cstdint>
#include <cstring>

#if NYBBLE_LANES > 4
// GCC 12 warns of the deliberately undefined registers inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define NYBBLE_INLINE [[gnu::always_inline]] inline

// NOLINTBEGIN(portability-simd-intrinsics)
namespace nybble::cpu::NYBBLE_ISA {

constexpr int64_t kLanes = NYBBLE_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));

template <typename To, typename From>
NYBBLE_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

/// Unlike memcpy, this keeps the type, and GCC then keeps accumulators in their registers.
template <typename T>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  T value;
};

template <typename T>
NYBBLE_INLINE T read(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <typename T>
NYBBLE_INLINE void write(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

NYBBLE_INLINE Vec splat(float value) {
  return value - Vec{};  // unlike a sum, this keeps -0 and so compiles to a bare broadcast
}

/// Four words from each of kLanes rows: lane i of words[j] is word j of row i.
struct Quad {
  Words words[4];
};

// Each instruction set defines these:
//
//   mul_add(a, b, c)         a * b + c, fused wherever the processor can
//   root(x)                  the square root
//   sum(x)                   of the lanes, in a fixed order
//   lane_numbers()           0, 1, 2, ...
//   read_bytes(from, bytes)  part of a vector, zero beyond; write_bytes is its converse
//   widen(halves)            16-bit lanes to 32-bit ones; narrow is its converse
//   from_f16(words)          the f16 in each low half
//   read_quad(from, stride)  see Quad
//   read_codes(from)         kLanes consecutive E2M1 codes' values
//   Codes(words).at(i)       the value of each word's i-th E2M1 code, times Codes::kUnit

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

#if NYBBLE_LANES > 4

NYBBLE_INLINE __m128i read_16(const std::byte* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}

#endif

#if NYBBLE_LANES == 16

NYBBLE_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
  return _mm512_fmadd_ps(a, b, c);
}

NYBBLE_INLINE Vec root(Vec x) {
  return _mm512_sqrt_ps(x);
}

NYBBLE_INLINE float sum(Vec x) {
  return _mm512_reduce_add_ps(x);
}

NYBBLE_INLINE Ints lane_numbers() {
  return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

template <typename T>
NYBBLE_INLINE T read_bytes(const void* from, int64_t bytes) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(T) == 64) {
    return as<T>(_mm512_maskz_loadu_epi8(mask, from));
  } else {
    return as<T>(_mm256_maskz_loadu_epi8(static_cast<uint32_t>(mask), from));
  }
}

template <typename T>
NYBBLE_INLINE void write_bytes(void* to, T value, int64_t bytes) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(T) == 64) {
    _mm512_mask_storeu_epi8(to, mask, as<__m512i>(value));
  } else {
    _mm256_mask_storeu_epi8(to, static_cast<uint32_t>(mask), as<__m256i>(value));
  }
}

NYBBLE_INLINE Words widen(Halves halves) {
  return as<Words>(_mm512_cvtepu16_epi32(as<__m256i>(halves)));
}

NYBBLE_INLINE Halves narrow(Words words) {
  return as<Halves>(_mm512_cvtepi32_epi16(as<__m512i>(words)));
}

NYBBLE_INLINE Vec from_f16(Words words) {
  return _mm512_cvtph_ps(as<__m256i>(narrow(words)));
}

NYBBLE_INLINE Quad read_quad(const std::byte* from, int64_t stride) {
  __m512i rows[4];
  for (int i = 0; i < 4; ++i) {
    const std::byte* row = from + i * stride;
    rows[i] = _mm512_castsi128_si512(read_16(row));
    rows[i] = _mm512_inserti32x4(rows[i], read_16(row + 4 * stride), 1);
    rows[i] = _mm512_inserti32x4(rows[i], read_16(row + 8 * stride), 2);
    rows[i] = _mm512_inserti32x4(rows[i], read_16(row + 12 * stride), 3);
  }
  const __m512i low01 = _mm512_unpacklo_epi32(rows[0], rows[1]);
  const __m512i low23 = _mm512_unpacklo_epi32(rows[2], rows[3]);
  const __m512i high01 = _mm512_unpackhi_epi32(rows[0], rows[1]);
  const __m512i high23 = _mm512_unpackhi_epi32(rows[2], rows[3]);
  return {{as<Words>(_mm512_unpacklo_epi64(low01, low23)),
           as<Words>(_mm512_unpackhi_epi64(low01, low23)),
           as<Words>(_mm512_unpacklo_epi64(high01, high23)),
           as<Words>(_mm512_unpackhi_epi64(high01, high23))}};
}

/// The value of the code in each lane's lowest four bits.
NYBBLE_INLINE Vec code_values(Words codes) {
  const Vec values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_permutexvar_ps(as<__m512i>(codes), values);
}

NYBBLE_INLINE Vec read_codes(const std::byte* from) {
  const Words words =
      lane_numbers() < 8 ? Words{} + read<uint32_t>(from) : Words{} + read<uint32_t>(from + 4);
  return code_values(words >> as<Words>((lane_numbers() & 7) * 4));
}

#else

template <typename T>
NYBBLE_INLINE T read_bytes(const void* from, int64_t bytes) {
  T value = {};
  std::memcpy(&value, from, bytes);
  return value;
}

template <typename T>
NYBBLE_INLINE void write_bytes(void* to, T value, int64_t bytes) {
  std::memcpy(to, &value, bytes);
}

#endif

#if NYBBLE_LANES == 8

NYBBLE_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
  return _mm256_fmadd_ps(a, b, c);
}

NYBBLE_INLINE Vec root(Vec x) {
  return _mm256_sqrt_ps(x);
}

NYBBLE_INLINE float sum(Vec x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

NYBBLE_INLINE Ints lane_numbers() {
  return Ints{0, 1, 2, 3, 4, 5, 6, 7};
}

NYBBLE_INLINE Words widen(Halves halves) {
  return as<Words>(_mm256_cvtepu16_epi32(as<__m128i>(halves)));
}

NYBBLE_INLINE Halves narrow(Words words) {
  const auto all = as<__m256i>(words);
  return as<Halves>(
      _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}

NYBBLE_INLINE Vec from_f16(Words words) {
  return _mm256_cvtph_ps(as<__m128i>(narrow(words & 0xFFFFU)));
}

NYBBLE_INLINE Quad read_quad(const std::byte* from, int64_t stride) {
  __m256i rows[4];
  for (int i = 0; i < 4; ++i) {
    const std::byte* row = from + i * stride;
    rows[i] = _mm256_castsi128_si256(read_16(row));
    rows[i] = _mm256_inserti128_si256(rows[i], read_16(row + 4 * stride), 1);
  }
  const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]);
  const __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
  const __m256i high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
  const __m256i high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
  return {{as<Words>(_mm256_unpacklo_epi64(low01, low23)),
           as<Words>(_mm256_unpackhi_epi64(low01, low23)),
           as<Words>(_mm256_unpacklo_epi64(high01, high23)),
           as<Words>(_mm256_unpackhi_epi64(high01, high23))}};
}

NYBBLE_INLINE Vec read_codes(const std::byte* from) {
  const Vec magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const Words codes = (Words{} + read<uint32_t>(from)) >> as<Words>(lane_numbers() * 4);
  const Vec magnitude = _mm256_permutevar8x32_ps(magnitudes, as<__m256i>(codes));
  return as<Vec>(as<Words>(magnitude) | ((codes << 28) & 0x80000000U));
}

/// Looks up 32 codes at a time as bytes that hold twice their values. A byte moved to the top of
/// its word then converts to a float.
class Codes {
 public:
  static constexpr float kUnit = 0x1p25F;

  NYBBLE_INLINE explicit Codes(Words words) : even_(doubled(words)), odd_(doubled(words >> 4)) {}

  NYBBLE_INLINE Vec at(int i) const {
    const Words bytes = i % 2 == 0 ? even_ : odd_;
    Words top = bytes & 0xFF000000U;
    if (i / 2 == 0) {
      top = bytes << 24;
    } else if (i / 2 < 3) {
      const Words order = (as<Words>((lane_numbers() & 3) * 4 + i / 2) << 24) | 0x808080U;
      top = as<Words>(_mm256_shuffle_epi8(as<__m256i>(bytes), as<__m256i>(order)));
    }
    return __builtin_convertvector(as<Ints>(top), Vec);
  }

 private:
  NYBBLE_INLINE static Words doubled(Words words) {
    const __m256i table = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
    return as<Words>(_mm256_shuffle_epi8(table, as<__m256i>(words & 0x0F0F0F0FU)));
  }

  Words even_;
  Words odd_;
};

#endif

#if NYBBLE_LANES == 4

NYBBLE_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#ifdef __FP_FAST_FMAF
  for (int i = 0; i < kLanes; ++i) {
    c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  }
  return c;
#else
  return a * b + c;
#endif
}

NYBBLE_INLINE Vec root(Vec x) {
  for (int i = 0; i < kLanes; ++i) {
    x[i] = __builtin_sqrtf(x[i]);
  }
  return x;
}

NYBBLE_INLINE float sum(Vec x) {
  return (x[0] + x[2]) + (x[1] + x[3]);
}

NYBBLE_INLINE Ints lane_numbers() {
  return Ints{0, 1, 2, 3};
}

NYBBLE_INLINE Words widen(Halves halves) {
  return __builtin_convertvector(halves, Words);
}

NYBBLE_INLINE Halves narrow(Words words) {
  return __builtin_convertvector(words, Halves);
}

NYBBLE_INLINE Vec from_f16(Words words) {
  const Words shifted = (words & 0x7FFFU) << 13;
  const Words finite = as<Words>(as<Vec>(shifted) * 0x1p112F);
  const Words magnitude = (words & 0x7C00U) == 0x7C00U ? shifted | 0x7F800000U : finite;
  return as<Vec>(magnitude | ((words & 0x8000U) << 16));
}

NYBBLE_INLINE Quad read_quad(const std::byte* from, int64_t stride) {
  const auto a = read<Words>(from);
  const auto b = read<Words>(from + stride);
  const auto c = read<Words>(from + 2 * stride);
  const auto d = read<Words>(from + 3 * stride);
  return {{Words{a[0], b[0], c[0], d[0]}, Words{a[1], b[1], c[1], d[1]},
           Words{a[2], b[2], c[2], d[2]}, Words{a[3], b[3], c[3], d[3]}}};
}

/// The value of the code in each lane's lowest four bits.
NYBBLE_INLINE Vec code_values(Words codes) {
  const Words index = codes & 7U;
  const Words fraction = as<Ints>(index) > 1 ? index << 22 : Words{};
  const Words magnitude = index == 0U ? Words{} : fraction + 0x3F000000U;
  return as<Vec>(magnitude | ((codes & 8U) << 28));
}

NYBBLE_INLINE Vec read_codes(const std::byte* from) {
  const uint32_t codes = read<uint16_t>(from);
  return code_values(Words{codes, codes >> 4, codes >> 8, codes >> 12});
}

#endif

#if NYBBLE_LANES != 8

class Codes {
 public:
  static constexpr float kUnit = 1;

  NYBBLE_INLINE explicit Codes(Words words) : words_(words) {}
  NYBBLE_INLINE Vec at(int i) const { return code_values(words_ >> (4 * i)); }

 private:
  Words words_;
};

#endif

}  // namespace nybble::cpu::NYBBLE_ISA
// NOLINTEND(portability-simd-intrinsics)
