#pragma once

// x wᵀ on AMX for as many tokens as the registers have sums for. The weight is read once, a strip
// at a time, and never leaves the L1 cache decoded. While one chunk of a strip is being decoded, a
// quarter of its rows at a time, the chunk before is multiplied.

#include "backend/cpu/bf16/blocks.h"
#include "backend/cpu/bf16/tile_registers.h"

namespace nybble::cpu::NYBBLE_ISA {

constexpr int kMostStreamStrips = 4;
constexpr int64_t kMostStreamTokens = kMostStreamStrips * kLanes;
constexpr int kChunkSteps = 4;

/// Calls body.operator()<i>() for each i below `count`, since a register's number is a constant.
template <int kMost, typename Body>
NYBBLE_INLINE void for_constants(int64_t count, const Body& body) {
  if constexpr (kMost > 0) {
    for_constants<kMost - 1>(count, body);
    if (count >= kMost) {
      body.template operator()<kMost - 1>();
    }
  }
}

/// Right strips, whose rows are only as long as the tokens need.
template <Order kOrder>
[[gnu::noinline]] void pack_stream_tokens(const Operand<Encoding::bf16>& x, std::byte* to) {
  if (x.rows() >= kLanes) {
    pack_right_from_rows<kOrder>(x, reinterpret_cast<Tile*>(to));
  } else if (x.rows() == 1) {
    x.row(0).for_steps<kOrder>(
        x.cols(), [&](int64_t step, Words pairs) { write(to + step * sizeof(Words), pairs); });
  } else {
    for (int64_t col = 0; col < x.cols(); col += kStep) {
      Tile tile;
      pack_right_from_rows<kOrder>(x.some_cols(col, kStep), &tile);
      for (const Words& row : tile.rows) {
        write(to, row);
        to += 4 * x.rows();
      }
    }
  }
}

/// The packed tokens.
struct RightStrips {
  const std::byte* data;
  int64_t count;
  int64_t row_bytes;
  int64_t strip_bytes;
};

/// Steps of a left strip that have been decoded, and wait to be multiplied.
struct Chunk {
  const Tile* left;
  int64_t first_step;
  int64_t steps;
  Tile* sums;  ///< where they go, if the chunk ends its strip

  template <int kIndex>
  NYBBLE_INLINE void multiply(const RightStrips& right) const {
    if (kIndex < steps) {
      constexpr int kWeights = kLeft + kIndex % 2;
      const std::byte* tokens = right.data + (first_step + kIndex) * kLanes * right.row_bytes;
      load_tile<kWeights>(left + kIndex);
      for_constants<kMostStreamStrips>(right.count, [&]<int kStrip>() {
        constexpr int kTokens = kRight + (kIndex + kStrip) % 2;
        load_tile<kTokens>(tokens + kStrip * right.strip_bytes, right.row_bytes);
        multiply_tiles<kSums + kStrip, kWeights, kTokens>();
      });
    }
    if (kIndex == kChunkSteps - 1 && sums != nullptr) {
      for_constants<kMostStreamStrips>(right.count, [&]<int kStrip>() {
        store_tile<kSums + kStrip>(sums + kStrip);
        zero_tile<kSums + kStrip>();
      });
    }
  }
};

template <Encoding kEncoding>
NYBBLE_INLINE void decode_rows(const Operand<kEncoding>& source, Tile* tiles, int64_t first,
                               int64_t count) {
  constexpr Order kOrder = cheapest_order(kEncoding);
  const auto decode = [&](int64_t row, int64_t cols) __attribute__((always_inline)) {
    source.row(row).template for_steps<kOrder>(
        cols, [&](int64_t step, Words pairs) { tiles[step].rows[row] = pairs; });
  };
  if (source.rows() == kLanes && source.cols() == kChunkSteps * kStep) [[likely]] {
#pragma GCC unroll 4
    for (int64_t row = first; row < first + count; ++row) {
      decode(row, kChunkSteps * kStep);
    }
    return;
  }
  for (int64_t row = first; row < least(first + count, source.rows()); ++row) {
    decode(row, source.cols());
  }
}

/// The scratch memory that `stream` needs.
inline int64_t stream_bytes(const BlockProduct& work) {
  const int64_t tiles = pieces_of(work.w.rows, kLanes) + pieces_of(work.w.cols, kStep);
  return (tiles * pieces_of(work.tokens, kLanes) + 1) * int64_t{sizeof(Tile)};
}

template <Encoding kEncoding>
[[gnu::flatten]] void stream(const BlockProduct& work, std::byte* scratch) {
  constexpr int kQuarter = kLanes / kChunkSteps;
  const Operand<kEncoding> weight = {work.w, nullptr};
  const int64_t lanes = least(work.tokens, kLanes);
  const int64_t strips = pieces_of(work.tokens, kLanes);
  auto* sums = reinterpret_cast<Tile*>(scratch);
  auto* packed = reinterpret_cast<std::byte*>(sums + pieces_of(weight.rows(), kLanes) * strips);
  const RightStrips right = {packed, strips, 4 * lanes,
                             pieces_of(weight.cols(), kStep) * int64_t{sizeof(Tile)}};
  ReadAhead<kEncoding> ahead(work.w);
  pack_stream_tokens<cheapest_order(kEncoding)>(tokens_of(work), packed);
  const TileRegisters registers(lanes);

  Tile buffers[2][kChunkSteps];
  Chunk waiting = {};
  for (int64_t row = 0; row < weight.rows(); row += kLanes) {
    const Operand<kEncoding> strip = weight.some_rows(row, kLanes);
    for (int64_t col = 0; col < weight.cols(); col += kChunkSteps * kStep) {
      const Operand<kEncoding> source = strip.some_cols(col, kChunkSteps * kStep);
      const int64_t steps = pieces_of(source.cols(), kStep);
      const uintptr_t claimed = ahead.claim(kLanes * steps);
      Tile* left = buffers[waiting.left == buffers[0] ? 1 : 0];
      for_constants<kChunkSteps>(kChunkSteps, [&]<int kIndex>() {
        if (kIndex < steps) {
          ReadAhead<kEncoding>::template fetch<kLanes>(claimed, kIndex);
        }
        decode_rows(source, left, kIndex * kQuarter, kQuarter);
        waiting.multiply<kIndex>(right);
      });
      const bool last = col + source.cols() == weight.cols();
      waiting = {left, col / kStep, steps, last ? sums + row / kLanes * strips : nullptr};
    }
  }
  for_constants<kChunkSteps>(kChunkSteps, [&]<int kIndex>() { waiting.multiply<kIndex>(right); });
  write_tiles(work, sums);
}

}  // namespace nybble::cpu::NYBBLE_ISA
