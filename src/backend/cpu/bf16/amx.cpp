// Products on AMX. One instruction adds a step of 32 products to each of 16 by 16 sums, rounding
// in its own way, so every batch size takes it: an output is the same chain of those steps whether
// its token comes alone or in a block.

#include "backend/cpu/bf16/blocks.h"
#include "backend/cpu/bf16/tile_registers.h"
#include "backend/cpu/bf16/tile_stream.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

template <int kTile>
NYBBLE_INLINE void begin_sums(const Tile* from, bool resume) {
  if (resume) {
    load_passing_tile<kTile>(from);
  } else {
    zero_tile<kTile>();
  }
}

/// With kTall there are two left strips, and with kWide two right ones.
template <bool kTall, bool kWide>
NYBBLE_INLINE void multiply_patch(const Patch& patch, Fetches& fetches) {
  Tile* upper = patch.sums;
  Tile* lower = kTall ? upper + patch.sums_stride : upper;
  begin_sums<kSums>(upper, patch.resume);
  if constexpr (kWide) {
    begin_sums<kSums + 1>(upper + 1, patch.resume);
  }
  if constexpr (kTall) {
    begin_sums<kSums + 2>(lower, patch.resume);
  }
  if constexpr (kTall && kWide) {
    begin_sums<kSums + 3>(lower + 1, patch.resume);
  }
  for (int64_t step = 0; step < patch.steps; ++step) {
    load_passing_tile<kRight>(patch.right + step);
    load_tile<kLeft>(patch.left + step);
    multiply_tiles<kSums, kLeft, kRight>();
    if constexpr (kTall) {
      load_tile<kLeft + 1>(patch.left + patch.steps + step);
      multiply_tiles<kSums + 2, kLeft + 1, kRight>();
    }
    if constexpr (kWide) {
      load_passing_tile<kRight + 1>(patch.right + patch.steps + step);
      multiply_tiles<kSums + 1, kLeft, kRight + 1>();
    }
    if constexpr (kTall && kWide) {
      multiply_tiles<kSums + 3, kLeft + 1, kRight + 1>();
    }
    fetches.tick();
  }
  store_tile<kSums>(upper);
  if constexpr (kTall) {
    store_tile<kSums + 2>(lower);
  }
  if constexpr (kWide) {
    store_tile<kSums + 1>(upper + 1);
  }
  if constexpr (kTall && kWide) {
    store_tile<kSums + 3>(lower + 1);
  }
}

struct TileUnit {
  static constexpr int64_t kRunSteps = 18;

  static constexpr Order order(Encoding left) { return cheapest_order(left); }

  NYBBLE_INLINE static void multiply(const Patch& patch, Fetches& fetches) {
    const bool tall = patch.rows > kLanes;
    const bool wide = patch.right_strips == 2;
    if (tall && wide) {
      multiply_patch<true, true>(patch, fetches);
    } else if (tall) {
      multiply_patch<true, false>(patch, fetches);
    } else if (wide) {
      multiply_patch<false, true>(patch, fetches);
    } else {
      multiply_patch<false, false>(patch, fetches);
    }
  }
};

bool streams(const BlockProduct& work) {
  return !work.transposed && work.tokens <= kMostStreamTokens;
}

int64_t scratch_bytes(const BlockProduct& work) {
  return streams(work) ? stream_bytes(work) : block_bytes(work);
}

template <Encoding kEncoding>
void multiply_encoded(const BlockProduct& work, std::byte* scratch) {
  if (streams(work)) {
    stream<kEncoding>(work, scratch);
    return;
  }
  const TileRegisters registers(kLanes);
  multiply_block<TileUnit, kEncoding>(work, scratch);
}

void multiply(const BlockProduct& work, std::byte* scratch) {
  if (work.w.encoding == Encoding::nvfp4) {
    multiply_encoded<Encoding::nvfp4>(work, scratch);
  } else {
    multiply_encoded<Encoding::bf16>(work, scratch);
  }
}

int64_t spin() {
  constexpr int64_t kRounds = 1 << 15;
  const TileRegisters registers(kLanes);
  load_tile<kLeft>(kCodeTable.values[32]);
  load_tile<kLeft + 1>(kCodeTable.values[161]);
  load_tile<kRight>(kCodeTable.values[42]);
  load_tile<kRight + 1>(kCodeTable.values[171]);
  for (int64_t round = 0; round < kRounds; ++round) {
    multiply_tiles<kSums, kLeft, kRight>();
    multiply_tiles<kSums + 1, kLeft, kRight + 1>();
    multiply_tiles<kSums + 2, kLeft + 1, kRight>();
    multiply_tiles<kSums + 3, kLeft + 1, kRight + 1>();
  }
  return kRounds * 4 * kLanes * kLanes * kStep;
}

}  // namespace

constinit const Bf16Kernels kBf16 = {
    .speed = 256,
    .panel = kLanes,
    .scratch_bytes = scratch_bytes,
    .multiply = multiply,
    .spin = spin,
};

}  // namespace nybble::cpu::NYBBLE_ISA
