#pragma once

// The layout of a tile, and its decoding in registers.
//
// A tile holds 4 x 4 squares of 16 x 16 codes, and then their scales. A square is an 8 x 8 matrix
// of 16-bit units, and unit (i, j) holds element (i, j) of each of the square's quarters. So
// ldmatrix gives a lane its share of a product's left operand, and ldmatrix.trans its share of the
// transposed one. Within a unit, the bits lie where few instructions make bf16 of them, by the
// method of nvfp4.cuh.
//
// A scale is a byte: bits 4 to 11 of the bf16 that is 2^119 times its magnitude. Its sign, or its
// being zero, is folded into the codes.

#include "backend/cuda/hopper/tiling.h"
#include "backend/cuda/nvfp4.cuh"

namespace nybble::cuda::hopper {

/// Where the units of row `row` of a tile lie, in the square `across` squares from its left.
constexpr int units_offset(int row, int across) {
  return (row / 16 * 4 + across) * 128 + row % 8 * 16;
}

/// Where their scale lies. A word holds those of rows 2i, 2i + 8, 2i + 1 and 2i + 9 of a square.
constexpr int scale_offset(int row, int across) {
  return kCodeBytes + (row / 16 * 4 + row % 8 / 2) * 16 + across * 4 + row % 2 * 2 + row / 8 % 2;
}

/// An E2M1 code's bits in a unit. Quarters are numbered going down first.
constexpr uint32_t place_code(uint32_t code, int quarter) {
  const uint32_t sign = code >> 3;
  if (quarter < 3) {
    return (sign << 15 | (code & 7) << 6) >> (3 * quarter);
  }
  return (code & 3) << 13 | sign << 11 | (code >> 2 & 1) << 10;
}

/// Widens the scales in two bytes of a word.
__device__ inline uint32_t widen_tile_scales(uint32_t word, int low_byte, int high_byte) {
  return pick_bytes(word, 0, 0x4040 + low_byte + high_byte * 0x100) * 16 + 0x70007000U;
}

/// The four quarters of two units, times the scales of the square's upper and lower rows.
__device__ inline Fragment decode_units(uint32_t units, uint32_t upper, uint32_t lower) {
  constexpr uint32_t kKept = 0x81C081C0U;
  // The last quarter has the bits that the others leave. One product shifts them three ways.
  const uint32_t last = ((units >> 10) & 0x001B001BU) * 0x4108U;
  return {multiply_pairs(units & kKept, upper), multiply_pairs((units << 3) & kKept, lower),
          multiply_pairs((units << 6) & kKept, upper), multiply_pairs(last & kKept, lower)};
}

/// A lane's share of a tile in shared memory, as the left operands of a group's four products.
template <bool kTransposed>
class TileShare {
 public:
  __device__ void load(uint32_t tile) {
    const int lane = lane_index();
    const int warp = warp_index() % 4;
    if constexpr (kTransposed) {
      units_ = load_matrices<true>(tile + units_offset(lane / 8 * 16 + lane % 8, warp));
      const uint32_t scales = tile + scale_offset(lane % 4 * 2, warp);
      unrolled<4>([&](int k) { scales_[k] = *shared_pointer<uint32_t>(scales + 64 * k); });
    } else {
      units_ = load_matrices<false>(tile + units_offset(warp * 16 + lane % 8, lane / 8));
      const uint4 words = *shared_pointer<uint4>(tile + scale_offset(warp * 16 + lane / 8 * 2, 0));
      scales_ = {words.x, words.y, words.z, words.w};
    }
  }

  /// The operand for depths 16k to 16k + 15.
  __device__ Fragment decode(int k) const {
    if constexpr (kTransposed) {
      const Fragment quarters = decode_units(units_[k], widen_tile_scales(scales_[k], 0, 2),
                                             widen_tile_scales(scales_[k], 1, 3));
      return {quarters[0], quarters[2], quarters[1], quarters[3]};
    } else {
      const int byte = lane_index() / 4 % 2 * 2;
      const uint32_t both = widen_tile_scales(scales_[k], byte, byte + 1);
      uint32_t upper = 0;
      uint32_t lower = 0;
      // Spelled like this it is free, as the multiplier can repeat half of a register.
      asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
          : "=r"(upper), "=r"(lower)
          : "r"(both));
      return decode_units(units_[k], upper, lower);
    }
  }

 private:
  Fragment units_;
  Fragment scales_;
};

}  // namespace nybble::cuda::hopper
