#pragma once

// AMX's eight tile registers. GCC's intrinsics for them do not tell the compiler which memory they
// read, so these are written in assembly.

#include "backend/cpu/bf16/operands.h"

namespace nybble::cpu::NYBBLE_ISA {

// The registers' roles: four for sums, and two for each operand.
constexpr int kSums = 0;
constexpr int kLeft = 4;
constexpr int kRight = 6;

/// Sets the registers up for as long as it lives, with `lanes` outputs in a right operand.
class TileRegisters {
 public:
  NYBBLE_INLINE explicit TileRegisters(int64_t lanes) {
    struct alignas(64) {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.row_bytes[tile] = 4 * (tile >= kLeft && tile < kRight ? kLanes : lanes);
      shapes.rows[tile] = kLanes;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
  NYBBLE_INLINE ~TileRegisters() { asm volatile("tilerelease"); }
};

template <int kTile>
NYBBLE_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
NYBBLE_INLINE void load_tile(const void* from, int64_t stride = sizeof(Words)) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

/// For a tile that should not push others out of the L1 cache.
template <int kTile>
NYBBLE_INLINE void load_passing_tile(const Tile* from) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(sizeof(Words)), "i"(kTile)
               : "memory");
}

template <int kTile>
NYBBLE_INLINE void store_tile(Tile* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(sizeof(Words)), "i"(kTile)
               : "memory");
}

template <int kSum, int kA, int kB>
NYBBLE_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kA), "i"(kB));
}

}  // namespace nybble::cpu::NYBBLE_ISA
