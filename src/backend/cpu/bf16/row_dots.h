#pragma once

// x wᵀ with the lanes along the weight's rows, so that one token fills them, and a row is decoded
// as it lies. The rows' length alone cuts them into runs. Within a run each lane sums its own pairs
// in order, then the lanes are added in a fixed tree, and the runs are added in order. A few tokens
// decode the weight in registers; more share a panel that is decoded into the L1 cache.

#include <type_traits>

#include "backend/cpu/bf16/operands.h"
#include "backend/cpu/bf16/prefetch.h"

// NOLINTBEGIN(portability-simd-intrinsics)
namespace nybble::cpu::NYBBLE_ISA {

/// The rows, and at most the tokens, whose sums are in registers together.
constexpr int kGroup = 4;
constexpr int64_t kLongestRowRun = 24 * kStep;

NYBBLE_INLINE Vec dot_add(Words a, Words b, Vec sums) {
  return _mm512_dpbf16_ps(sums, as<__m512bh>(a), as<__m512bh>(b));
}

/// Place i of each quarter receives the sum of that quarter of x[i].
NYBBLE_INLINE Vec sum_within_quarters(const Vec (&x)[kGroup]) {
  const Vec first = _mm512_unpacklo_ps(x[0], x[1]) + _mm512_unpackhi_ps(x[0], x[1]);
  const Vec second = _mm512_unpacklo_ps(x[2], x[3]) + _mm512_unpackhi_ps(x[2], x[3]);
  return _mm512_shuffle_ps(first, second, 0x44) + _mm512_shuffle_ps(first, second, 0xEE);
}

/// Quarter i receives the sum of the quarters of x[i].
NYBBLE_INLINE Vec sum_quarters(const Vec (&x)[kGroup]) {
  const auto add_neighbours = [](Vec a, Vec b) {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD);
  };
  return add_neighbours(add_neighbours(x[0], x[1]), add_neighbours(x[2], x[3]));
}

/// Packs tokens in groups, each of which has its tokens side by side for every step.
template <Order kOrder>
void pack_token_groups(const Operand<Encoding::bf16> x, Words* out) {
  const int64_t steps = pieces_of(x.cols(), kStep);
  for (int64_t first = 0; first < x.rows(); first += kGroup, out += kGroup * steps) {
    const int64_t tokens = least(kGroup, x.rows() - first);
    for (int64_t token = 0; token < tokens; ++token) {
      x.row(first + token).for_steps<kOrder>(x.cols(), [&](int64_t step, Words pairs) {
        out[step * tokens + token] = pairs;
      });
    }
  }
}

/// Adds one run of up to 16 rows, times a group of tokens, to a vector of `totals` for each token.
/// `ahead` is a ReadAhead to keep going, or nullptr.
template <int kTokens, Encoding kEncoding, typename Ahead>
[[gnu::noinline]] void add_run_for(const Operand<kEncoding>& panel, const Words* x, Vec* totals,
                                   Ahead ahead) {
  constexpr bool kStreams = !std::is_null_pointer_v<Ahead>;
  const int64_t whole = panel.cols() / kStep;
  Vec quarters[kTokens][kGroup];
#pragma GCC unroll 1
  for (int64_t group = 0; group < kGroup; ++group) {
    Cursor<kEncoding> rows[kGroup];
    Vec sums[kTokens][kGroup] = {};
#pragma GCC unroll 4
    for (int i = 0; i < kGroup; ++i) {
      rows[i] = panel.row(least(group * kGroup + i, panel.rows() - 1));
    }
    uintptr_t claimed = 0;
    if constexpr (kStreams) {
      claimed = ahead->claim(kGroup * whole);
    }
    const auto add = [&](int64_t step, int64_t cols) __attribute__((always_inline)) {
      if constexpr (kStreams) {
        ReadAhead<kEncoding>::template fetch<kGroup>(claimed, step);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kGroup; ++i) {
        const Words weights = rows[i].template step<cheapest_order(kEncoding)>(step, cols);
#pragma GCC unroll 4
        for (int token = 0; token < kTokens; ++token) {
          sums[token][i] = dot_add(weights, x[step * kTokens + token], sums[token][i]);
        }
      }
    };
    for (int64_t step = 0; step < whole; ++step) {
      add(step, kStep);
    }
    if (panel.cols() > whole * kStep) [[unlikely]] {
      add(whole, panel.cols() - whole * kStep);
    }
#pragma GCC unroll 4
    for (int token = 0; token < kTokens; ++token) {
      quarters[token][group] = sum_within_quarters(sums[token]);
    }
  }
#pragma GCC unroll 4
  for (int token = 0; token < kTokens; ++token) {
    totals[token] += sum_quarters(quarters[token]);
  }
}

template <int kMost = kGroup, typename... Arguments>
NYBBLE_INLINE void add_run(int64_t tokens, const Arguments&... arguments) {
  if (tokens >= kMost) {
    add_run_for<kMost>(arguments...);
  } else if constexpr (kMost > 1) {
    add_run<kMost - 1>(tokens, arguments...);
  }
}

/// One group of tokens, for which the weight is read once, in address order.
template <Encoding kEncoding>
void add_streamed(const Operand<kEncoding> weight, const Operand<Encoding::bf16>& tokens,
                  int64_t run, Words* x, Vec* totals) {
  const int64_t count = tokens.rows();
  ReadAhead<kEncoding> ahead(weight.matrix);
  pack_token_groups<cheapest_order(kEncoding)>(tokens, x);
  for (int64_t row = 0; row < weight.rows(); row += kLanes, totals += count) {
    for (int64_t k = 0; k < weight.cols(); k += run) {
      add_run(count, weight.some_rows(row, kLanes).some_cols(k, run), x + k / kStep * count, totals,
              &ahead);
    }
  }
}

template <Encoding kEncoding>
void add_in_panels(const Operand<kEncoding> weight, const Operand<Encoding::bf16>& tokens,
                   int64_t run, Words* x, Vec* totals) {
  constexpr Order kOrder = cheapest_order(kEncoding);
  const int64_t count = tokens.rows();
  Words decoded[kLanes][kLongestRowRun / kStep + 1];  // an odd stride spreads over the cache's sets
  for (int64_t k = 0; k < weight.cols(); k += run) {
    const Operand<kEncoding> slice = weight.some_cols(k, run);
    const int64_t steps = pieces_of(slice.cols(), kStep);
    pack_token_groups<kOrder>(tokens.some_cols(k, run), x);
    for (int64_t row = 0; row < weight.rows(); row += kLanes) {
      const Operand<kEncoding> rows = slice.some_rows(row, kLanes);
      for (int64_t i = 0; i < rows.rows(); ++i) {
        rows.row(i).template for_steps<kOrder>(
            rows.cols(), [&](int64_t step, Words pairs) { decoded[i][step] = pairs; });
      }
      const Operand<Encoding::bf16> panel = {{.encoding = Encoding::bf16,
                                              .data = reinterpret_cast<const std::byte*>(decoded),
                                              .stride = sizeof(decoded[0]),
                                              .rows = rows.rows(),
                                              .cols = steps * kStep}};
      Lookahead lookahead;
      lookahead.add(slice.some_rows(row + kLanes, kLanes));
      Fetches fetches = lookahead.spread_over(pieces_of(count, kGroup));
      for (int64_t token = 0; token < count; token += kGroup) {
        fetches.tick();
        add_run(count - token, panel, x + token * steps, totals + row / kLanes * count + token,
                nullptr);
      }
    }
  }
}

/// The scratch memory that multiply_along_rows needs.
inline int64_t row_dot_bytes(const BlockProduct& work) {
  const int64_t steps = pieces_of(work.tokens <= kGroup ? work.w.cols : kLongestRowRun, kStep);
  return work.tokens * (pieces_of(work.w.rows, kLanes) + steps) * int64_t{sizeof(Vec)};
}

template <Encoding kEncoding>
void multiply_along_rows(const BlockProduct work, std::byte* scratch) {
  const Operand<kEncoding> weight = {work.w, nullptr};
  const int64_t run = even_run(weight.cols(), kLongestRowRun);
  const int64_t vectors = pieces_of(weight.rows(), kLanes) * work.tokens;
  auto* totals = reinterpret_cast<Vec*>(scratch);  // by 16 rows, and then by token
  auto* x = reinterpret_cast<Words*>(totals + vectors);
  std::memset(scratch, 0, vectors * sizeof(Vec));
  if (work.tokens <= kGroup) {
    add_streamed(weight, tokens_of(work), run, x, totals);
  } else {
    add_in_panels(weight, tokens_of(work), run, x, totals);
  }
  for (int64_t token = 0; token < work.tokens; ++token) {
    const Row y(work.y, token);
    for_lanes(weight.rows(), [&](int64_t col, int64_t lanes) {
      write_sums(work, y, col, lanes, totals[col / kLanes * work.tokens + token]);
    });
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
// NOLINTEND(portability-simd-intrinsics)
