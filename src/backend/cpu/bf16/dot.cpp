// Products on AVX-512's bf16 dot product. The instruction is two f32 multiply-adds, of the high
// halves and then of the low ones, with subnormals taken as zero. So with each pair swapped, an
// output of a block is the very chain that the f32 kernels make, at twice their rate. Long rows of
// a weight, in the forward direction, go to row_dots.h.

#include "backend/cpu/bf16/blocks.h"
#include "backend/cpu/bf16/row_dots.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

/// Rows from this length on repay the sums across lanes.
constexpr int64_t kLeastRowDepth = 512;

/// Multiplies kRows rows of a left strip from `first`, with their sums in registers.
template <int kRows, int kStrips>
void multiply_rows(const Patch& patch, int64_t first, Fetches& fetches) {
  const int64_t steps = patch.steps;
  const int64_t row = first % kLanes;
  const Tile* left = patch.left + first / kLanes * steps;
  const Tile* right = patch.right;
  Tile* tiles = patch.sums + first / kLanes * patch.sums_stride;

  Vec sums[kRows][kStrips];
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < kStrips; ++j) {
      sums[i][j] = patch.resume ? load_f32(&tiles[j].rows[row + i]) : Vec{};
    }
  }
  int64_t step = 0;
  do {
    if (first == 0) {
      fetches.tick();
    }
    const auto* factors = reinterpret_cast<const std::byte*>(&left[step].rows[row]);
#pragma GCC unroll 1
    for (int64_t pair = 0; pair < kLanes; ++pair) {
#pragma GCC unroll 16
      for (int i = 0; i < kRows; ++i) {
        const Words factor = Words{} + read<uint32_t>(factors + i * sizeof(Words) + 4 * pair);
#pragma GCC unroll 2
        for (int j = 0; j < kStrips; ++j) {
          sums[i][j] = dot_add(right[j * steps + step].rows[pair], factor, sums[i][j]);
        }
      }
    }
  } while (++step < steps);
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < kStrips; ++j) {
      write(&tiles[j].rows[row + i], sums[i][j]);
    }
  }
}

struct DotUnit {
  static constexpr int64_t kRunSteps = 9;

  static constexpr Order order(Encoding /*left*/) { return Order::swapped; }

  static void multiply(const Patch& patch, Fetches& fetches) {
    const bool wide = patch.right_strips == 2;
    for (int64_t row = 0; row < patch.rows; row += wide ? 8 : 16) {
      if (wide) {
        multiply_rows<8, 2>(patch, row, fetches);
      } else {
        multiply_rows<16, 1>(patch, row, fetches);
      }
    }
  }
};

bool along_rows(const BlockProduct& work) {
  return !work.transposed && work.w.cols >= kLeastRowDepth;
}

/// A few tokens would leave most of a block's lanes idle, and the f32 kernels give the same bits.
bool in_floats(const BlockProduct& work) {
  return !work.transposed && !along_rows(work) && work.tokens <= kMaxStreamRows &&
         work.w.cols % kStep == 0 && work.w.rows % avx512::kProducts.panel == 0;
}

void multiply_in_floats(const BlockProduct& work, std::byte* scratch) {
  constexpr unsigned kSubnormalsAreZero = 0x8040;
  const int64_t depth = work.w.cols;
  const int64_t width = work.w.rows;
  auto* x = reinterpret_cast<float*>(scratch);
  float* sums = x + work.tokens * depth;
  for (int64_t token = 0; token < work.tokens; ++token) {
    const Row from(work.x, work.picks != nullptr ? work.picks[token] : token);
    for (int64_t col = 0; col < depth; col += kLanes) {
      store_f32(x + token * depth + col, from.load(col, kLanes));
    }
  }
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kSubnormalsAreZero);
  avx512::kProducts.stream(x, work.tokens, work.w, sums, width);
  _mm_setcsr(mode);
  for (int64_t token = 0; token < work.tokens; ++token) {
    for (int64_t col = 0; col < width; col += kLanes) {
      write_sums(work, Row(work.y, token), col, kLanes, load_f32(sums + token * width + col));
    }
  }
}

int64_t scratch_bytes(const BlockProduct& work) {
  if (in_floats(work)) {
    return work.tokens * (work.w.rows + work.w.cols) * int64_t{sizeof(float)};
  }
  return along_rows(work) ? row_dot_bytes(work) : block_bytes(work);
}

template <Encoding kEncoding>
void multiply_encoded(const BlockProduct& work, std::byte* scratch) {
  if (along_rows(work)) {
    multiply_along_rows<kEncoding>(work, scratch);
  } else {
    multiply_block<DotUnit, kEncoding>(work, scratch);
  }
}

void multiply(const BlockProduct& work, std::byte* scratch) {
  if (in_floats(work)) {
    multiply_in_floats(work, scratch);
  } else if (work.w.encoding == Encoding::nvfp4) {
    multiply_encoded<Encoding::nvfp4>(work, scratch);
  } else {
    multiply_encoded<Encoding::bf16>(work, scratch);
  }
}

int64_t spin() {
  constexpr int64_t kRounds = 1 << 18;
  constexpr int kChains = 16;
  const auto factors = read<Words>(kCodeTable.values[59]);
  Vec sums[kChains];
  for (int i = 0; i < kChains; ++i) {
    sums[i] = splat(static_cast<float>(i));
  }
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
    for (Vec& sum : sums) {
      sum = dot_add(factors, factors, sum);
    }
  }
  for (const Vec& sum : sums) {
    consume(sum);
  }
  return kRounds * kChains * kStep;
}

}  // namespace

constinit const Bf16Kernels kBf16 = {
    .speed = 64,
    .panel = 2 * kLanes,
    .scratch_bytes = scratch_bytes,
    .multiply = multiply,
    .spin = spin,
};

}  // namespace nybble::cpu::NYBBLE_ISA
