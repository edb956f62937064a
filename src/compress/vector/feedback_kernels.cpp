// A lane holds a row of weights, so all lanes follow one column order and one feedback matrix, and
// nothing crosses lanes. No library function is used: the linker might keep this file's copy of it,
// with instructions that the machine lacks.

#include "compress/vector/feedback_kernels.h"

namespace nybble::cpu::NYBBLE_ISA {
namespace {

constexpr int kLanes = NYBBLE_LANES;
using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
/// Only for `at`: `auto` and templates would forget that it may be misaligned.
using StoredFloats [[gnu::vector_size(4 * kLanes), gnu::aligned(4), gnu::may_alias]] = float;

/// Sums that the registers hold at once.
constexpr int kSums = kLanes == 16 ? 16 : 8;

/// E4M3 codes from the one that the block's largest weight sets: 0.6 to 4 times that scale. Where
/// one input outweighs the rest, a far scale that fits its weight exactly is often the best.
constexpr int kFirstStep = -6;
constexpr int kLastStep = 16;
constexpr int kLargestScale = 0x7E;
constexpr int32_t kExponent = 0x7F800000;
constexpr int32_t kMagnitude = 0x7FFFFFFF;
constexpr int32_t kOne = 127 << 23;

Ints bits_of(Floats values) {
  return __builtin_bit_cast(Ints, values);
}

Floats floats_of(Ints bits) {
  return __builtin_bit_cast(Floats, bits);
}

StoredFloats& at(float* address) {
  return *reinterpret_cast<StoredFloats*>(address);
}

template <typename Vector, typename Scalar>
Vector clamp(Vector values, Scalar least, Scalar most) {
  values = values > least ? values : least;
  return values < most ? values : most;
}

/// The nearest E2M1 value. Adding a number whose last place is the grid's step does the rounding.
Floats nearest_on_grid(Floats values) {
  const Floats clipped = clamp(values, -6.0F, 6.0F);
  const Ints power = bits_of(clipped) & kExponent;
  const Floats carrier = floats_of((power > kOne ? power : kOne) + (22 << 23 | 1 << 22));
  return (clipped + carrier) - carrier;
}

Ints e2m1_code(Floats on_grid) {
  const Ints size = bits_of(on_grid) & kMagnitude;
  const Ints below_one = size > 0 ? 1 : Ints{};
  return (size >= kOne ? (size >> 22) - 252 : below_one) | (bits_of(on_grid) >> 28 & 8);
}

Floats e4m3_value(Ints codes) {
  const Floats subnormal = __builtin_convertvector(codes, Floats) * 0x1p-9F;
  return codes < 8 ? subnormal : floats_of((codes + (120 << 3)) << 20);
}

Ints e4m3_code(Floats scales) {
  const Floats bounded = clamp(scales, 0.0F, 448.0F);
  const Ints subnormal = __builtin_convertvector(bounded * 0x1p9F + 0.5F, Ints);
  return bounded < 0x1p-6F ? subnormal : ((bits_of(bounded) + 0x80000) >> 20) - (120 << 3);
}

/// sums[j] = the sum over k of panel[k][j] * vectors[k], whose rows lie `stride` apart.
void multiply(const float* panel, float* vectors, int64_t stride, int64_t depth, Floats* sums) {
  for (int first = 0; first < kPanel; first += kSums) {
    Floats held[kSums] = {};
    for (int64_t k = 0; k < depth; ++k) {
      const Floats vector = at(vectors + k * stride);
#pragma GCC unroll 16
      for (int j = 0; j < kSums; ++j) {
        held[j] += panel[k * kPanel + first + j] * vector;
      }
    }
#pragma GCC unroll 16
    for (int j = 0; j < kSums; ++j) {
      sums[first + j] = held[j];
    }
  }
}

/// Finishes the tile of `rows` that lies under the diagonal tile of `above`, a finished panel.
void solve_tile(const float* above, float* rows, int64_t column) {
  const float* diagonal = above + column * kPanel;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    Floats sums[kPanel];
    multiply(above, rows + lane, kPanel, column, sums);
    float* tile = rows + column * kPanel + lane;
    for (int64_t j = 0; j < kPanel; ++j) {
      Floats value = at(tile + j * kPanel) - sums[j];
      for (int64_t k = 0; k < j; ++k) {
        value -= diagonal[k * kPanel + j] * at(tile + k * kPanel);
      }
      at(tile + j * kPanel) = value / diagonal[j * kPanel + j];
    }
  }
}

bool factor_diagonal(float* rows, int64_t column) {
  float* tile = rows + column * kPanel;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    Floats sums[kPanel];
    multiply(rows, rows + lane, kPanel, column, sums);
    for (int64_t j = 0; j < kPanel; ++j) {
      at(tile + j * kPanel + lane) -= sums[j];
    }
  }
  for (int64_t j = 0; j < kPanel; ++j) {
    float* own = tile + j * kPanel;
    for (int64_t k = 0; k < j; ++k) {
      for (int64_t i = j; i < kPanel; ++i) {
        own[i] -= tile[k * kPanel + j] * tile[k * kPanel + i];
      }
    }
    const bool positive = own[j] > 0;
    if (!positive) {
      return false;
    }
    const float root = __builtin_sqrtf(own[j]);
    for (int64_t i = 0; i < kPanel; ++i) {
      own[i] = i < j ? 0 : own[i] / root;
    }
  }
  return true;
}

bool factor(float* matrix, int64_t panels) {
  float* rows = matrix;
  for (int64_t panel = 0; panel < panels; ++panel) {
    const float* above = matrix;
    for (int64_t earlier = 0; earlier < panel; ++earlier) {
      solve_tile(above, rows, earlier * kPanel);
      above += (earlier + 1) * kPanel * kPanel;
    }
    if (!factor_diagonal(rows, panel * kPanel)) {
      return false;
    }
    rows += (panel + 1) * kPanel * kPanel;
  }
  return true;
}

/// One block of each lane's row.
struct Block {
  const float* feedback;  ///< the diagonal tile
  const float* costs;
  Floats ideal[kPanel];  ///< the unrounded weights that would best make up for earlier errors
};

/// Rounds the columns in turn, each making up for those before it. Returns the cost.
Floats try_scales(const Block& block, Floats scales, Floats* on_grid) {
  const Floats inverses = 1.0F / scales;
  Floats errors[kPanel];
  Floats cost = {};
#pragma GCC unroll 16
  for (int j = 0; j < kPanel; ++j) {
    Floats target = block.ideal[j];
#pragma GCC unroll 16
    for (int i = 0; i < j; ++i) {
      target += block.feedback[i * kPanel + j] * errors[i];
    }
    on_grid[j] = nearest_on_grid(target * inverses);
    errors[j] = block.ideal[j] - on_grid[j] * scales;
    const Floats miss = target - on_grid[j] * scales;
    cost += block.costs[j] * miss * miss;
  }
  return cost;
}

Ints choose_scales(const Block& block) {
  Ints largest = {};
  for (const Floats& weight : block.ideal) {
    const Ints size = bits_of(weight) & kMagnitude;
    largest = size > largest ? size : largest;
  }
  const Ints start = clamp(e4m3_code(floats_of(largest) / 6.0F), 1, kLargestScale);
  Ints best = start;
  Floats least = Floats{} + __builtin_inff();
  for (int step = kFirstStep; step <= kLastStep; ++step) {
    const Ints codes = clamp(start + step, 1, kLargestScale);
    Floats on_grid[kPanel];
    const Floats cost = try_scales(block, e4m3_value(codes), on_grid);
    best = cost < least ? codes : best;
    least = cost < least ? cost : least;
  }
  return best;
}

void round_block(const FeedbackWork& work, const float* panel, int64_t index, int lane) {
  const int64_t first = index * kPanel;
  float* values = work.values + first * kFeedbackRows + lane;
  Block block;  // NOLINT(*-member-init): filled below
  block.feedback = panel + first * kPanel;
  block.costs = work.costs + first;
  Floats shifts[kPanel];
  multiply(panel, work.values + lane, kFeedbackRows, first, shifts);
  for (int64_t j = 0; j < kPanel; ++j) {
    for (int64_t i = 0; i < j; ++i) {
      shifts[j] -= block.feedback[i * kPanel + j] * shifts[i];
    }
    block.ideal[j] = at(values + j * kFeedbackRows) + shifts[j];
  }

  const Ints codes = choose_scales(block);
  const Floats scales = e4m3_value(codes);
  Floats on_grid[kPanel];
  try_scales(block, scales, on_grid);
  Ints words[] = {{}, {}, codes};
  for (int64_t j = 0; j < kPanel; ++j) {
    at(values + j * kFeedbackRows) -= on_grid[j] * scales;
    const int32_t place = work.columns[first + j] % 16;
    words[place / 8] |= e2m1_code(on_grid[j]) << place % 8 * 4;
  }
  for (int64_t word = 0; word < 3; ++word) {
    __builtin_memcpy(work.rounded + (3 * index + word) * kFeedbackRows + lane, &words[word],
                     sizeof(Ints));
  }
}

void round(const FeedbackWork& work) {
  const float* panel = work.feedback;
  for (int64_t index = 0; index < work.blocks; ++index) {
    for (int lane = 0; lane < kFeedbackRows; lane += kLanes) {
      round_block(work, panel, index, lane);
    }
    panel += (index + 1) * kPanel * kPanel;
  }
}

}  // namespace

const FeedbackKernels kFeedbackKernels = {factor, round};

}  // namespace nybble::cpu::NYBBLE_ISA
