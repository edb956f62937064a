#pragma once

// The operands of the bf16 instructions. Both multiply pairs of bf16 along the contraction: a word
// of the left operand meets a vector of the right one, whose lanes are 16 outputs. These functions
// lay bf16 or NVFP4 rows out for either side, in AVX-512.

#include "backend/cpu/vector/math.h"

// NOLINTBEGIN(portability-simd-intrinsics)
namespace nybble::cpu::NYBBLE_ISA {

/// The depth that one tile covers: a vector of bf16.
constexpr int64_t kStep = 2 * kLanes;

/// The length, in whole steps, that cuts `depth` evenly into runs of at most `longest`.
NYBBLE_INLINE int64_t even_run(int64_t depth, int64_t longest) {
  return pieces_of(depth, pieces_of(depth, longest) * kStep) * kStep;
}

/// On the left, a step of 16 rows. On the right, a step's 16 pairs of 16 outputs. Or their f32
/// sums. The tiles of the same rows or outputs for consecutive steps form a strip.
struct Tile {
  Words rows[kLanes];
};

/// How a step's columns lie in a vector.
enum class Order {
  natural,
  swapped,  ///< each pair's first column is in its high half
  spread,   ///< interleaving two such vectors gives the first 16 columns, and then the others
  nibbles,  ///< the cheapest to decode: quarter q has the q-th code of every 16 bits
};

/// For a product that may take a step's columns in any fixed order.
constexpr Order cheapest_order(Encoding weight) {
  return weight == Encoding::nvfp4 ? Order::nibbles : Order::natural;
}

constexpr int column_at(Order order, int place) {
  if (order == Order::spread) {
    return place / 8 * 4 + place % 4 + place / 4 % 2 * 16;
  }
  if (order == Order::nibbles) {
    return place % 8 * 4 + place / 8;
  }
  return order == Order::swapped ? place ^ 1 : place;
}

/// A vector of 16-bit constants.
struct alignas(64) Pattern {
  uint16_t values[kStep];
};

template <typename Function>
consteval Pattern pattern_of(Order order, const Function& of_column) {
  Pattern pattern = {};
  for (int place = 0; place < kStep; ++place) {
    pattern.values[place] = of_column(column_at(order, place));
  }
  return pattern;
}

NYBBLE_INLINE __m512i load(const Pattern& pattern) {
  return _mm512_load_si512(pattern.values);
}

/// Every E2M1 code times every E4M3 scale, which bf16 holds exactly.
struct alignas(64) CodeTable {
  uint16_t values[256][16];
};

inline constexpr CodeTable kCodeTable = [] {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  CodeTable table = {};
  for (int scale = 0; scale < 256; ++scale) {
    const int exponent = scale >> 3 & 15;
    const int units = exponent == 0 ? scale & 7 : (8 + (scale & 7)) << (exponent - 1);
    for (int code = 0; code < 16; ++code) {
      const float value = static_cast<float>(units) * 0x1p-9F * kMagnitudes[code & 7];
      const uint32_t sign = (scale >> 7 ^ code >> 3) << 15;
      const bool nan = (scale & 0x7F) == 0x7F;
      table.values[scale][code] = nan ? 0x7FC0 : sign | __builtin_bit_cast(uint32_t, value) >> 16;
    }
  }
  return table;
}();

/// Decodes two blocks: the table's rows for their scales make one vector, which the codes index.
template <Order kOrder>
NYBBLE_INLINE Words decode_step(__m128i codes, uint8_t first_scale, uint8_t second_scale) {
  static constexpr Pattern kSources =
      pattern_of(kOrder, [](int col) { return col / 4 * 0x202 + 0x100; });
  static constexpr Pattern kShifts = pattern_of(kOrder, [](int col) { return col % 4 * 4; });
  static constexpr Pattern kBlocks = pattern_of(kOrder, [](int col) { return col & 16; });
  constexpr int kFirstAndSecondOrThird = 0xEA;

  __m512i fours = _mm512_broadcast_i32x4(codes);  // each place needs the 16 bits with its code
  if constexpr (kOrder != Order::nibbles) {
    fours = _mm512_shuffle_epi8(fours, load(kSources));
  }
  const __m512i indices =
      _mm512_ternarylogic_epi32(_mm512_srlv_epi16(fours, load(kShifts)), _mm512_set1_epi16(15),
                                load(kBlocks), kFirstAndSecondOrThird);
  const __m512i values =
      _mm512_inserti64x4(_mm512_castsi256_si512(read<__m256i>(kCodeTable.values[first_scale])),
                         read<__m256i>(kCodeTable.values[second_scale]), 1);
  return as<Words>(_mm512_permutexvar_epi16(indices, values));
}

/// A place in one row of bf16 or NVFP4.
template <Encoding kEncoding>
struct Cursor {
  static constexpr bool kPacked = kEncoding == Encoding::nvfp4;
  static constexpr int64_t kStepBytes = kPacked ? kStep / 2 : 2 * kStep;

  const std::byte* data;
  const uint8_t* scales;

  /// The first `cols` columns of a step from here, and zero for the rest.
  template <Order kOrder>
  NYBBLE_INLINE Words step(int64_t index, int64_t cols = kStep) const {
    const std::byte* from = data + index * kStepBytes;
    if constexpr (kPacked) {
      if (cols < kStep) {
        return decode_step<kOrder>(_mm_cvtsi64_si128(read<int64_t>(from)), scales[2 * index], 0);
      }
      return decode_step<kOrder>(read_16(from), scales[2 * index], scales[2 * index + 1]);
    } else {
      const Words pairs = cols < kStep ? read_bytes<Words>(from, 2 * cols) : read<Words>(from);
      if constexpr (kOrder == Order::spread || kOrder == Order::nibbles) {
        static constexpr Pattern kColumns = pattern_of(kOrder, [](int col) { return col; });
        return as<Words>(_mm512_permutexvar_epi16(load(kColumns), as<__m512i>(pairs)));
      }
      return kOrder == Order::swapped ? pairs << 16 | pairs >> 16 : pairs;
    }
  }

  /// Calls take(index, vector) for each step of `cols` columns.
  template <Order kOrder, typename Take>
  NYBBLE_INLINE void for_steps(int64_t cols, const Take& take) const {
    const int64_t whole = cols / kStep;
#pragma GCC unroll 4
    for (int64_t index = 0; index < whole; ++index) {
      take(index, step<kOrder>(index));
    }
    if (cols > whole * kStep) {
      take(whole, step<kOrder>(whole, cols - whole * kStep));
    }
  }
};

/// A window on a weight or on tokens.
template <Encoding kEncoding>
struct Operand {
  Matrix matrix;
  const int32_t* picks;  ///< as in BlockProduct

  NYBBLE_INLINE int64_t rows() const { return matrix.rows; }
  NYBBLE_INLINE int64_t cols() const { return matrix.cols; }

  NYBBLE_INLINE Cursor<kEncoding> row(int64_t index) const {
    if constexpr (kEncoding == Encoding::nvfp4) {
      return {matrix.data + index * matrix.stride,
              reinterpret_cast<const uint8_t*>(matrix.scales) + index * matrix.scale_stride};
    }
    return {matrix.data + (picks != nullptr ? picks[index] : index) * matrix.stride, nullptr};
  }

  /// What exists of `count` rows from `first`.
  NYBBLE_INLINE Operand some_rows(int64_t first, int64_t count) const {
    Operand part = *this;
    part.matrix.rows = first < rows() ? least(count, rows() - first) : 0;
    if (part.rows() > 0 && picks != nullptr) {
      part.picks += first;
    } else if (part.rows() > 0) {
      part.matrix.data += first * matrix.stride;
      part.matrix.scales += first * matrix.scale_stride;
    }
    return part;
  }

  /// What exists of `count` columns from `first`, which starts a step.
  NYBBLE_INLINE Operand some_cols(int64_t first, int64_t count) const {
    Operand part = *this;
    part.matrix.cols = first < cols() ? least(count, cols() - first) : 0;
    if (part.cols() > 0) {
      part.matrix.data += first / kStep * Cursor<kEncoding>::kStepBytes;
      part.matrix.scales += kEncoding == Encoding::nvfp4 ? first / kNvfp4Block : 0;
    }
    return part;
  }
};

NYBBLE_INLINE Operand<Encoding::bf16> tokens_of(const BlockProduct& work) {
  const Matrix x = {.encoding = Encoding::bf16,
                    .data = static_cast<const std::byte*>(work.x.data),
                    .stride = 2 * work.x.stride,
                    .rows = work.tokens,
                    .cols = work.transposed ? work.w.rows : work.w.cols};
  return {x, work.picks};
}

/// Writes `lanes` of a token's sums, as RowKernels::scale_add would.
NYBBLE_INLINE void write_sums(const BlockProduct& work, const Row& y, int64_t col, int64_t lanes,
                              Vec sums) {
  y.store(
      col, lanes,
      work.accumulate ? mul_add(sums, splat(work.scale), y.load(col, lanes)) : sums * work.scale);
}

NYBBLE_INLINE void transpose(Tile& tile) {
  __m512i a[kLanes];
  __m512i b[kLanes];
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; i += 2) {
    a[i] = _mm512_unpacklo_epi32(as<__m512i>(tile.rows[i]), as<__m512i>(tile.rows[i + 1]));
    a[i + 1] = _mm512_unpackhi_epi32(as<__m512i>(tile.rows[i]), as<__m512i>(tile.rows[i + 1]));
  }
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) {
    b[i] = _mm512_unpacklo_epi64(a[i], a[i + 2]);
    b[i + 1] = _mm512_unpackhi_epi64(a[i], a[i + 2]);
    b[i + 2] = _mm512_unpacklo_epi64(a[i + 1], a[i + 3]);
    b[i + 3] = _mm512_unpackhi_epi64(a[i + 1], a[i + 3]);
  }
  constexpr int kEvenQuarters = 0x88;
  constexpr int kOddQuarters = 0xDD;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const __m512i top_even = _mm512_shuffle_i32x4(b[i], b[i + 4], kEvenQuarters);
    const __m512i top_odd = _mm512_shuffle_i32x4(b[i], b[i + 4], kOddQuarters);
    const __m512i bottom_even = _mm512_shuffle_i32x4(b[i + 8], b[i + 12], kEvenQuarters);
    const __m512i bottom_odd = _mm512_shuffle_i32x4(b[i + 8], b[i + 12], kOddQuarters);
    tile.rows[i] = as<Words>(_mm512_shuffle_i32x4(top_even, bottom_even, kEvenQuarters));
    tile.rows[i + 4] = as<Words>(_mm512_shuffle_i32x4(top_odd, bottom_odd, kEvenQuarters));
    tile.rows[i + 8] = as<Words>(_mm512_shuffle_i32x4(top_even, bottom_even, kOddQuarters));
    tile.rows[i + 12] = as<Words>(_mm512_shuffle_i32x4(top_odd, bottom_odd, kOddQuarters));
  }
}

/// Left strips, from rows that run along the contraction. Rows that the last strip lacks are left
/// as they are: they only reach sums that nothing reads.
template <Order kOrder, Encoding kEncoding>
[[gnu::noinline]] void pack_left(const Operand<kEncoding> source, Tile* strips) {
  const int64_t steps = pieces_of(source.cols(), kStep);
  for (int64_t row = 0; row < source.rows(); ++row) {
    Tile* strip = strips + row / kLanes * steps;
    source.row(row).template for_steps<kOrder>(
        source.cols(), [&](int64_t step, Words pairs) { strip[step].rows[row % kLanes] = pairs; });
  }
}

/// Right strips, from rows that run along the contraction: each row becomes a lane.
template <Order kOrder>
[[gnu::noinline]] void pack_right_from_rows(const Operand<Encoding::bf16> source, Tile* strips) {
  for (int64_t first = 0; first < source.rows(); first += kLanes) {
    Cursor<Encoding::bf16> rows[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      rows[i] = source.row(least(first + i, source.rows() - 1));
    }
    for (int64_t step = 0; step * kStep < source.cols(); ++step) {
      Tile tile;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        tile.rows[i] = rows[i].step<kOrder>(step, source.cols() - step * kStep);
      }
      transpose(tile);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        strips->rows[i] = tile.rows[i];
      }
      ++strips;
    }
  }
}

/// An even number of right strips, from columns that run along the contraction: each column stays
/// a lane, and the rows are interleaved in twos.
template <Order kOrder, Encoding kEncoding>
[[gnu::noinline]] void pack_right_from_columns(const Operand<kEncoding> source, Tile* strips) {
  const int64_t steps = pieces_of(source.rows(), kStep);
  for (int64_t step = 0; step < steps; ++step) {
    const Operand<kEncoding> rows = source.some_rows(step * kStep, kStep);
    for (int64_t index = 0; index * kStep < rows.cols(); ++index) {
      Tile* tile = strips + 2 * index * steps + step;
      const auto interleave = [&](const auto& read_row) __attribute__((always_inline)) {
#pragma GCC unroll 2
        for (int64_t pair = 0; pair < kLanes; ++pair) {
          const int64_t swap = kOrder == Order::swapped ? 1 : 0;
          const auto low = as<__m512i>(read_row(2 * pair + swap));
          const auto high = as<__m512i>(read_row(2 * pair + 1 - swap));
          tile[0].rows[pair] = as<Words>(_mm512_unpacklo_epi16(low, high));
          tile[steps].rows[pair] = as<Words>(_mm512_unpackhi_epi16(low, high));
        }
      };
      const int64_t cols = rows.cols() - index * kStep;
      if (rows.rows() == kStep && cols >= kStep) {
        interleave([&](int64_t row) { return rows.row(row).template step<Order::spread>(index); });
      } else {
        interleave([&](int64_t row) {
          return row < rows.rows() ? rows.row(row).template step<Order::spread>(index, cols)
                                   : Words{};
        });
      }
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
// NOLINTEND(portability-simd-intrinsics)
