#pragma once

// NVFP4 to bf16, two elements to a register, by moving bits.
//
// An E2M1 code whose sign is put in bf16's sign, and its other bits across the two lowest exponent
// bits and the highest mantissa bit, reads as its value times 2^-126 (0.5 as a subnormal, which
// bf16 products keep). Block scales are widened to their value times 2^119, the most that 448
// leaves room for. The product has at most six significant bits and is normal, so it is exact.

#include "backend/cuda/mma.cuh"
#include "backend/cuda/weight.h"

namespace nybble::cuda {

/// Byte i of the result is byte (selector's nibble i) of `low` and then `high`. Adding eight to a
/// nibble repeats that byte's sign bit instead.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
  return product;
}

/// Widens the E4M3 scales in bytes `first` and `second` of `low` and then `high`.
__device__ inline uint32_t widen_scales(uint32_t low, uint32_t high, int first, int second) {
  const uint32_t extended = pick_bytes(low, high, 0x8080 + first * 0x0011 + second * 0x1100);
  const uint32_t tiny = (extended << 4) & 0x87F087F0U;  // the scales times 2^-120
  constexpr uint32_t kTwoTo120 = 0x7B807B80U;
  constexpr uint32_t kTwoTo119 = 0x7B007B00U;
  return multiply_pairs(multiply_pairs(tiny, kTwoTo120), kTwoTo119);
}

/// Decodes a code in each half of `codes`, at bit `kBit`, with nothing else set.
template <int kBit = 0>
__device__ uint32_t decode_pair(uint32_t codes, uint32_t scales) {
  // One product makes two shifted copies: one supplies the sign, the other the magnitude.
  return multiply_pairs((codes * (0x1040U >> kBit)) & 0x81C081C0U, scales);
}

/// Pair i of the result is codes 2i and 2i + 1 of the word's eight.
__device__ inline Fragment decode_neighbours(uint32_t word, uint32_t scales) {
  const uint32_t even = word & 0x0F0F0F0FU;
  const uint32_t odd = (word >> 4) & 0x0F0F0F0FU;
  Fragment pairs;
  unrolled<4>(
      [&](int i) { pairs[i] = decode_pair(pick_bytes(even, odd, 0x8480 + i * 0x0101), scales); });
  return pairs;
}

/// Pair i of the result is code i of each half of the word.
__device__ inline Fragment decode_halves(uint32_t word, uint32_t scales) {
  const uint32_t upper = word >> 8;
  return {decode_pair(word & 0x000F000FU, scales), decode_pair<4>(word & 0x00F000F0U, scales),
          decode_pair(upper & 0x000F000FU, scales), decode_pair<4>(upper & 0x00F000F0U, scales)};
}

}  // namespace nybble::cuda
