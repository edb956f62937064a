// Activations in NVFP4, keys in FP8, and rows' statistics.

#include <algorithm>
#include <cmath>
#include <span>

#include "backend/harness.h"
#include "backend/packed_keys.h"

namespace nybble::kernel_test {
namespace {

using Rounding = Kernel;

/// The nearest of a format's `count` rising magnitudes, with ties to the even code.
double nearest(double value, double (*decode)(int), int count) {
  int best = 0;
  for (int code = 1; code < count; ++code) {
    const double gain =
        std::abs(std::abs(value) - decode(best)) - std::abs(std::abs(value) - decode(code));
    best = gain > 0 || (gain == 0 && code % 2 == 0) ? code : best;
  }
  return std::copysign(decode(best), value);
}

double largest_of(std::span<const double> values) {
  return std::abs(std::ranges::max(values, {}, [](double value) { return std::abs(value); }));
}

TEST_P(Rounding, ActivationsAreRoundedAsW4A4KernelsRoundThem) {
  constexpr float kScale = 0x1p-8F;
  Table x = normal(37, 96);
  std::fill_n(&x(1, 16), 16, 0);
  std::fill_n(&x(2, 16), 16, 0x1p-30);
  x(3, 5) = 64;
  x(30, 95) = -32;
  Table expected = x;
  for (size_t first = 0; first < x.values.size(); first += 16) {
    const auto block = std::span(expected.values).subspan(first, 16);
    const double scale = nearest(largest_of(block) / 6 / kScale, reference::e4m3, 127);
    for (double& value : block) {
      value = scale > 0 ? nearest(value / scale / kScale, reference::e2m1, 8) * scale : 0;
    }
  }

  const Tensor input = put(x);
  const Tensor y = poisoned(x.rows, x.cols);
  const Tensor counts = put(Indices{1, 0, -1, 0});
  run({y, counts}, [&](Backend& device) { device.round_activations(input, kScale, y, counts); });
  expect_equal("rounded", y, expected);
  expect_equal("counts", counts, Table::row(Indices{3, 0, 37 * 6 - 1, 1}));
}

TEST_P(Rounding, RowNorms) {
  for (const int64_t cols : {1, 77, 6144}) {
    const Table x = normal(9, cols);
    Table norms(1, x.rows);
    Table largest(1, x.rows);
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) {
        norms(0, row) = std::hypot(norms(0, row), x(row, col));
      }
      largest(0, row) = largest_of(std::span(&x(row, 0), cols));
    }
    const Tensor input = put(x);
    const Tensor first = poisoned(1, x.rows, DType::f32);
    const Tensor second = poisoned(1, x.rows, DType::f32);
    run({first, second}, [&](Backend& device) { device.row_norms(input, first, second); });
    expect_near("norms", first, norms);
    expect_equal("largest", second, largest);
  }
}

TEST_P(Rounding, PackedKeysComeBackAsTheNearestInE4M3) {
  constexpr int64_t kWidth = 576;
  // Two sequences of 7 and 3 keys in pages of 4, each with one query.
  const Indices rows{8, 9, 10, 11, 0, 1, 2, 12, 13, 14};
  const KeyLayout layout{.offsets = put(Indices{0, 1, 2}),
                         .sequences = put(Indices{0, 1}),
                         .positions = put(Indices{6, 2}),
                         .pages = put(Indices{8, 0, 12, 0}).with_cols(2),
                         .page_size = 4,
                         .max_keys = 8,
                         .max_queries = 1};
  Table keys = normal(10, kWidth);
  std::fill_n(&keys(1, 0), kWidth, 0);
  keys(5, 7) = 0x1p20;
  Table expected = keys;
  for (int64_t row = 0; row < keys.rows; ++row) {
    const std::span key(&expected(row, 0), kWidth);
    int exponent = 0;
    std::frexp(largest_of(key), &exponent);
    const double scale = std::ldexp(1, exponent - 8);
    for (double& value : key) {
      value = nearest(value / scale, reference::e4m3, 127) * scale;
    }
  }

  const Tensor packed = poisoned(16, packed_key_words(kWidth), DType::i32);
  backend().pack_keys(put(keys), put(rows), packed);
  const Tensor all = poisoned(16, kWidth);
  backend().unpack_keys(packed, layout, {}, all);
  expect_equal("visible keys", put(get(all).pick(rows)), expected);

  const Tensor some = poisoned(16, kWidth);
  backend().unpack_keys(packed, layout, put(Indices{1, 5, 2, -1}).with_cols(2), some);
  expect_equal("selected keys", put(get(some).pick({9, 1, 14})), expected.pick({1, 5, 9}));
}

NYBBLE_ON_EVERY_TARGET(Rounding);

}  // namespace
}  // namespace nybble::kernel_test
