// Products on AMX. One instruction adds a step of 32 products to each of 16 by 16 sums, rounding
// in its own way, so every batch size takes it: an output is the same chain of those steps whether
// its token comes alone or in a block.

#include "backend/cpu/bf16/blocks.h"
#include "backend/cpu/bf16/tile_registers.h"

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
void multiply_patch(const Patch patch, Lookahead& lookahead) {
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
    lookahead.tick();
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

  static void multiply(const Patch& patch, Lookahead& lookahead) {
    const bool tall = patch.rows > kLanes;
    if (patch.right_strips == 2) {
      (tall ? multiply_patch<true, true> : multiply_patch<false, true>)(patch, lookahead);
    } else {
      (tall ? multiply_patch<true, false> : multiply_patch<false, false>)(patch, lookahead);
    }
  }
};

/// The one right strip of a few tokens, with rows only as long as the tokens need.
template <Order kOrder>
void pack_few_tokens(const Operand<Encoding::bf16>& x, std::byte* to) {
  if (x.rows() == 1) {
    x.row(0).for_steps<kOrder>(
        x.cols(), [&](int64_t step, Words pairs) { write(to + step * sizeof(Words), pairs); });
    return;
  }
  for (int64_t col = 0; col < x.cols(); col += kStep) {
    Tile tile;
    pack_right_from_rows<kOrder>(x.some_cols(col, kStep), &tile);
    for (const Words& row : tile.rows) {
      write(to, row);
      to += 4 * x.rows();
    }
  }
}

constexpr int64_t kChunkSteps = 4;

/// Steps of a left strip that have been decoded, and wait to be multiplied.
struct Chunk {
  const Tile* left;
  const std::byte* right;
  int64_t right_stride;
  int64_t steps;
  Tile* sums;  ///< where they go, if the chunk ends its strip

  template <int kIndex>
  NYBBLE_INLINE void multiply() const {
    if (kIndex < steps) {
      load_tile<kLeft + kIndex % 2>(left + kIndex);
      load_tile<kRight + kIndex % 2>(right + kIndex * kLanes * right_stride, right_stride);
      multiply_tiles<kSums, kLeft + kIndex % 2, kRight + kIndex % 2>();
    }
    if (kIndex == kChunkSteps - 1 && sums != nullptr) {
      store_tile<kSums>(sums);
      zero_tile<kSums>();
    }
  }
};

/// Up to a strip of tokens, for which the weight is read once, a strip at a time. While a chunk is
/// being decoded, a quarter of its rows at a time, the one before is multiplied.
template <Encoding kEncoding>
void stream(const BlockProduct& work, std::byte* scratch) {
  constexpr Order kOrder = cheapest_order(kEncoding);
  const Operand<kEncoding> weight = {work.w, nullptr};
  auto* sums = reinterpret_cast<Tile*>(scratch);
  auto* right = reinterpret_cast<std::byte*>(sums + pieces_of(weight.rows(), kLanes));
  const int64_t right_stride = 4 * work.tokens;
  ReadAhead<kEncoding> ahead(work.w);
  pack_few_tokens<kOrder>(tokens_of(work), right);
  const TileRegisters registers(work.tokens);

  Tile buffers[2][kChunkSteps];
  Chunk waiting = {};
  for (int64_t row = 0; row < weight.rows(); row += kLanes) {
    for (int64_t col = 0; col < weight.cols(); col += kChunkSteps * kStep) {
      const auto source = weight.some_rows(row, kLanes).some_cols(col, kChunkSteps * kStep);
      Tile* left = buffers[waiting.left == buffers[0] ? 1 : 0];
      const uintptr_t claimed = ahead.claim(kLanes * pieces_of(source.cols(), kStep));
      const auto decode_quarter = [&](int64_t quarter) __attribute__((always_inline)) {
        ReadAhead<kEncoding>::template fetch<4 * kChunkSteps>(claimed, quarter);
        for (int64_t i = 4 * quarter; i < least(4 * quarter + 4, source.rows()); ++i) {
          const auto put = [&](int64_t step, Words pairs) { left[step].rows[i] = pairs; };
          if (source.cols() == kChunkSteps * kStep) {
            source.row(i).template for_steps<kOrder>(kChunkSteps * kStep, put);
          } else {
            source.row(i).template for_steps<kOrder>(source.cols(), put);
          }
        }
      };
      decode_quarter(0);
      waiting.multiply<0>();
      decode_quarter(1);
      waiting.multiply<1>();
      decode_quarter(2);
      waiting.multiply<2>();
      decode_quarter(3);
      waiting.multiply<3>();
      waiting = {.left = left,
                 .right = right + col / 2 * right_stride,
                 .right_stride = right_stride,
                 .steps = pieces_of(source.cols(), kStep),
                 .sums = col + source.cols() == weight.cols() ? sums + row / kLanes : nullptr};
    }
  }
  waiting.multiply<0>();
  waiting.multiply<1>();
  waiting.multiply<2>();
  waiting.multiply<3>();
  write_tiles(work, sums);
}

bool streams(const BlockProduct& work) {
  return !work.transposed && work.tokens <= kLanes;
}

int64_t scratch_bytes(const BlockProduct& work) {
  const int64_t tiles = pieces_of(work.w.rows, kLanes) + pieces_of(work.w.cols, kStep) + 1;
  return streams(work) ? tiles * int64_t{sizeof(Tile)} : block_bytes(work);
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
