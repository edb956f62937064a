#include "compress/rounding.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/cpu/cpu.h"
#include "core/error.h"
#include "core/random.h"
#include "format/codecs.h"

namespace nybble {
namespace {

constexpr Shape kShape = {24, 37 * kNvfp4Block};

struct Rounded {
  float global_scale;
  RoundedMatrix matrix;
};

Rounded rounded(const std::vector<float>& values, Scales scales) {
  ThreadPool threads(1);
  const HostMatrix matrix{.shape = kShape,
                          .data = reinterpret_cast<const std::byte*>(values.data())};
  const float global_scale = global_scale_for(largest_magnitude(matrix, threads), scales);
  return {global_scale, round_to_nvfp4(matrix, global_scale, scales, threads)};
}

/// With the best of all 126 scales in every block.
double least_error(const std::vector<float>& values, float global_scale) {
  double total = 0;
  for (size_t first = 0; first < values.size(); first += kNvfp4Block) {
    double least = std::numeric_limits<double>::infinity();
    for (uint8_t scale = 1; scale <= 126; ++scale) {
      const float unit = e4m3_to_float(scale) * global_scale;
      double error = 0;
      for (size_t i = first; i < first + kNvfp4Block; ++i) {
        error += std::pow(e2m1_to_float(float_to_e2m1(values[i] / unit)) * unit - values[i], 2);
      }
      least = std::min(least, error);
    }
    total += least;
  }
  return total;
}

TEST(ScaleSearch, ComesWithinAThousandthOfTryingEveryScale) {
  Random random(7);
  for (const double tail : {0.0, 0.7}) {
    std::vector<float> values(kShape.size());
    for (float& value : values) {
      value = static_cast<float>(0.02 * random.normal() * std::exp(tail * random.normal()));
    }
    const auto [global_scale, matrix] = rounded(values, Scales::search);
    EXPECT_NEAR(std::sqrt(matrix.error.error / least_error(values, global_scale)), 1, 1e-3) << tail;
    EXPECT_LT(matrix.error.error, rounded(values, Scales::modelopt).matrix.error.error);
  }
}

TEST(ScaleSearch, KeepsWeightsThatNvfp4HoldsExactly) {
  Random random(7);
  std::vector<float> values(kShape.size());
  for (size_t first = 0; first < values.size(); first += kNvfp4Block) {
    const float scale = first == 0 ? kE4m3Max : e4m3_to_float(random.between(40, 126));
    // Every other block stops at 4, where its largest weight would set the wrong scale.
    const int top = first / kNvfp4Block % 2 == 0 ? 7 : 6;
    for (size_t i = 0; i < kNvfp4Block; ++i) {
      values[first + i] = scale * e2m1_to_float(i == 0 ? top : random.between(0, top));
    }
  }
  EXPECT_EQ(rounded(values, Scales::search).matrix.error.error, 0);
  EXPECT_GT(rounded(values, Scales::modelopt).matrix.error.error, 0);
}

/// Blocks of every size that E4M3 can scale, and some beyond, as bf16 bits. One is all zeros.
std::vector<uint16_t> wide_weights(Shape shape) {
  Random random(3);
  std::vector<uint16_t> bits(shape.size());
  for (size_t first = kNvfp4Block; first < bits.size(); first += kNvfp4Block) {
    const double size = std::ldexp(1.0, -static_cast<int>(random.between(0, 24)));
    for (size_t i = first; i < first + kNvfp4Block; ++i) {
      bits[i] = float_to_bf16(static_cast<float>(size * random.normal()));
    }
  }
  return bits;
}

TEST(Rounding, GivesTheNearestCodesOnEveryInstructionSet) {
  const Shape shape = {131, 37 * kNvfp4Block};  // two threads' pieces, and a short last tile
  const std::vector<uint16_t> bits = wide_weights(shape);
  ThreadPool threads(2);
  for (const Encoding encoding : {Encoding::bf16, Encoding::f16}) {
    const HostMatrix matrix = {encoding, shape, reinterpret_cast<const std::byte*>(bits.data())};
    const std::vector<float> values = decode_matrix(matrix);
    const HostMatrix wide = {Encoding::f32, shape,
                             reinterpret_cast<const std::byte*>(values.data())};
    const float largest = largest_magnitude(matrix, threads);
    EXPECT_EQ(largest, std::max(std::ranges::max(values), -std::ranges::min(values)));
    for (const Scales scales : {Scales::search, Scales::modelopt}) {
      const float global_scale = global_scale_for(largest, scales);
      const RoundedMatrix first = round_to_nvfp4(wide, global_scale, scales, threads, "portable");
      std::vector<uint8_t> codes(values.size() / 2);
      double error = 0;
      for (size_t i = 0; i < values.size(); ++i) {
        const float unit = e4m3_to_float(first.block_scales[i / kNvfp4Block]) * global_scale;
        const uint8_t code = float_to_e2m1(values[i] / unit);
        codes[i / 2] |= code << (4 * (i % 2));
        error += std::pow(e2m1_to_float(code) * unit - values[i], 2);
      }
      EXPECT_NEAR(first.error.error / error, 1, 1e-5);
      for (const std::string& name : cpu_instruction_sets()) {
        const RoundedMatrix other = round_to_nvfp4(matrix, global_scale, scales, threads, name);
        EXPECT_TRUE(other.codes == codes) << name;
        EXPECT_TRUE(other.block_scales == first.block_scales) << name;
        EXPECT_EQ(other.error.error, first.error.error) << name;
      }
    }
  }
}

TEST(Rounding, AnUnderstatedLargestWeightGivesNoNanScale) {
  const std::vector<uint16_t> bits = wide_weights(kShape);
  const HostMatrix matrix = {Encoding::bf16, kShape,
                             reinterpret_cast<const std::byte*>(bits.data())};
  ThreadPool threads(1);
  for (const Scales scales : {Scales::search, Scales::modelopt}) {
    const RoundedMatrix rounded =
        round_to_nvfp4(matrix, global_scale_for(0.01F, scales), scales, threads);
    EXPECT_EQ(std::ranges::max(rounded.block_scales), kE4m3Nan - 1);
    EXPECT_GT(std::ranges::min(rounded.block_scales), 0);
  }
}

TEST(ScaleSearch, HasAName) {
  EXPECT_EQ(scales_named("search"), Scales::search);
  EXPECT_EQ(scales_named("modelopt"), Scales::modelopt);
  EXPECT_THROW(scales_named("mse"), Error);
}

}  // namespace
}  // namespace nybble
