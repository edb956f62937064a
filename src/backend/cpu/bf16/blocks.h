#pragma once

// A block of a product, on either kind of bf16 instruction. The weight is never transposed: it is
// the left operand in the forward direction, whose sums therefore come out transposed, and the
// right one in the input gradient. For each run of the contraction, the whole right operand is
// packed into the L2 cache, and the left one into L1, two strips at a time. Sums rest in f32
// between runs, so the runs leave no mark on them.

#include "backend/cpu/bf16/operands.h"
#include "backend/cpu/bf16/prefetch.h"

namespace nybble::cpu::NYBBLE_ISA {

constexpr int64_t kMostRunSteps = 18;

/// Up to two left strips times up to two right ones.
struct Patch {
  const Tile* left;
  const Tile* right;
  int64_t steps;
  int64_t rows;  ///< of the left strips
  int64_t right_strips;
  Tile* sums;
  int64_t sums_stride;  ///< from one left strip's tiles to the next one's
  bool resume;
};

/// Writes y from tiles of sums, which lie by left strip and then by right strip.
[[gnu::noinline]] inline void write_tiles(const BlockProduct work, const Tile* sums) {
  const int64_t width = work.transposed ? work.w.cols : work.w.rows;
  const int64_t right_strips = pieces_of(work.transposed ? width : work.tokens, kLanes);
  for (int64_t token = 0; token < work.tokens; token += kLanes) {
    const int64_t tokens = least(kLanes, work.tokens - token);
    for_lanes(width, [&](int64_t col, int64_t lanes) {
      const Tile* tile = sums + token / kLanes * right_strips + col / kLanes;
      Tile turned;
      if (!work.transposed) {
        turned = sums[col / kLanes * right_strips + token / kLanes];
        transpose(turned);
        tile = &turned;
      }
      for (int64_t i = 0; i < tokens; ++i) {
        write_sums(work, Row(work.y, token + i), col, lanes, as<Vec>(tile->rows[i]));
      }
    });
  }
}

/// `Unit` gives the order of columns, the steps in a run, and multiply(patch, fetches).
template <typename Unit, bool kTransposed, Encoding kLeft, Encoding kRight>
void multiply_operands(const Operand<kLeft> left, const Operand<kRight> right, Tile* sums) {
  constexpr Order kOrder = Unit::order(kLeft);
  constexpr int64_t kHeight = 2 * kLanes;
  const int64_t depth = left.cols();
  const int64_t panels = pieces_of(left.rows(), kHeight);
  const int64_t right_strips = pieces_of(kTransposed ? right.cols() : right.rows(), kLanes);
  // A right operand that is used only once should not leave L1 on the way.
  const int64_t longest = kTransposed && panels == 1 ? 1 : Unit::kRunSteps;
  const int64_t run = even_run(depth, longest * kStep);
  const auto right_run = [&](int64_t k) {
    return kTransposed ? right.some_rows(k, run) : right.some_cols(k, run);
  };
  Tile* left_tiles = sums + pieces_of(left.rows(), kLanes) * right_strips;
  Tile* right_tiles = left_tiles + 2 * kMostRunSteps;

  for (int64_t k = 0; k < depth; k += run) {
    if constexpr (kTransposed) {
      pack_right_from_columns<kOrder>(right_run(k), right_tiles);
    } else {
      pack_right_from_rows<kOrder>(right_run(k), right_tiles);
    }
    const int64_t steps = pieces_of(least(run, depth - k), kStep);
    const Operand<kRight> next_right = right_run(k + run);
    const int64_t share = pieces_of(next_right.rows(), panels);

    for (int64_t panel = 0; panel < panels; ++panel) {
      const Operand<kLeft> rows = left.some_rows(panel * kHeight, kHeight).some_cols(k, run);
      pack_left<kOrder>(rows, left_tiles);
      const int64_t next = (panel + 1) % panels;
      Lookahead lookahead;
      lookahead.add(left.some_rows(next * kHeight, kHeight).some_cols(next > 0 ? k : k + run, run));
      lookahead.add(next_right.some_rows(panel * share, share));
      Fetches fetches = lookahead.spread_over(pieces_of(right_strips, 2) * steps);

      for (int64_t strip = 0; strip < right_strips; strip += 2) {
        Unit::multiply({.left = left_tiles,
                        .right = right_tiles + strip * steps,
                        .steps = steps,
                        .rows = rows.rows(),
                        .right_strips = least(2, right_strips - strip),
                        .sums = sums + 2 * panel * right_strips + strip,
                        .sums_stride = right_strips,
                        .resume = k > 0},
                       fetches);
      }
    }
  }
}

/// The scratch memory that multiply_block needs.
inline int64_t block_bytes(const BlockProduct& work) {
  const int64_t token_strips = pieces_of(work.tokens, kLanes);
  const int64_t weight_strips = pieces_of(work.transposed ? work.w.cols : work.w.rows, kLanes);
  const int64_t right_strips = work.transposed ? weight_strips + 1 : token_strips;
  return (token_strips * weight_strips + (2 + right_strips) * kMostRunSteps) *
         int64_t{sizeof(Tile)};
}

template <typename Unit, Encoding kEncoding>
void multiply_block(const BlockProduct& work, std::byte* scratch) {
  static_assert(Unit::kRunSteps <= kMostRunSteps);
  const Operand<kEncoding> weight = {work.w, nullptr};
  auto* sums = reinterpret_cast<Tile*>(scratch);
  if (work.transposed) {
    multiply_operands<Unit, true>(tokens_of(work), weight, sums);
  } else {
    multiply_operands<Unit, false>(weight, tokens_of(work), sums);
  }
  write_tiles(work, sums);
}

}  // namespace nybble::cpu::NYBBLE_ISA
