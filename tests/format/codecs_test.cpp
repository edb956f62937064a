#include "format/codecs.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "seeds.h"

namespace nybble {
namespace {

/// Between each two neighbouring codes: both ends, either side of the middle, and the middle.
void expect_nearest_even(float (*decode)(uint8_t), uint8_t (*encode)(float), uint8_t last) {
  for (uint8_t code = 0; code < last; ++code) {
    const float middle = (decode(code) + decode(code + 1)) / 2;
    EXPECT_EQ(encode(decode(code)), code);
    EXPECT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(encode(middle), code + code % 2);
    EXPECT_EQ(encode(std::nextafter(middle, 1e9F)), code + 1);
  }
  EXPECT_EQ(encode(decode(last)), last);
  EXPECT_EQ(encode(std::numeric_limits<float>::infinity()), last);
}

TEST(Codecs, E4m3FollowsItsDefinition) {
  for (int bits = 0; bits < 0x7F; ++bits) {
    const int exponent = bits / 8;
    const double fraction = (bits % 8) / 8.0;
    const double value =
        exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
    EXPECT_EQ(e4m3_to_float(bits), value);
    EXPECT_EQ(e4m3_to_float(bits + 0x80), -value);
    EXPECT_EQ(float_to_e4m3(static_cast<float>(-value)), bits + 0x80);
  }
  EXPECT_TRUE(std::isnan(e4m3_to_float(0x7F)));
  EXPECT_TRUE(std::isnan(e4m3_to_float(0xFF)));
}

TEST(Codecs, RoundToNearestEvenAndSaturate) {
  expect_nearest_even(e4m3_to_float, float_to_e4m3, 0x7E);
  expect_nearest_even(e2m1_to_float, float_to_e2m1, 7);
  EXPECT_EQ(float_to_e2m1(-0.1F), 8);
  EXPECT_EQ(float_to_e2m1(-0.0F), 0);
  EXPECT_EQ(float_to_e2m1(-7), 15);
}

/// By trying every code up to `last`. The sign is the next bit above those of `last`.
uint8_t nearest_code(float value, float (*decode)(uint8_t), uint8_t last) {
  const double size = std::min(std::abs(value), decode(last));
  uint8_t best = 0;
  for (int code = 1; code <= last; ++code) {
    const double nearer = std::abs(decode(best) - size) - std::abs(decode(code) - size);
    best = nearer > 0 || (nearer == 0 && code % 2 == 0) ? code : best;
  }
  return best + (value < 0 ? std::bit_ceil(last + 1U) : 0);
}

TEST(Codecs, AnyFloatGetsTheNearestCode) {
  for_seeds(3000, [](Random& random) {
    // Short fractions, so that ties are common, and now and then any size at all.
    const int places = random.between(1, 23);
    const int exponent = chance(random, 8) ? random.between(-149, 127) : random.between(-12, 9);
    const double fraction = std::ldexp(random.between(0, (1 << places) - 1), -places);
    const auto value =
        static_cast<float>(std::ldexp(1 + fraction, exponent) * pick(random, {1, -1}));
    EXPECT_EQ(float_to_e4m3(value), nearest_code(value, e4m3_to_float, 0x7E)) << value;
    EXPECT_EQ(float_to_e2m1(value), nearest_code(value, e2m1_to_float, 7)) << value;
  });
}

TEST(Codecs, DecodeEveryCodeUnderEveryScale) {
  const std::vector<float> sizes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  for (uint8_t scale = 0; scale < 0x7F; ++scale) {
    scales.push_back(scale);
    codes.insert(codes.end(), {0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE});
  }
  const std::vector<float> values =
      decode_matrix({.encoding = Encoding::nvfp4,
                     .shape = {0x7F, 16},
                     .data = reinterpret_cast<const std::byte*>(codes.data()),
                     .block_scales = scales.data(),
                     .global_scale = 0.25});
  for (size_t i = 0; i < values.size(); ++i) {
    const float code = i % 16 < 8 ? sizes[i % 8] : -sizes[i % 8];
    EXPECT_EQ(values[i], code * e4m3_to_float(i / 16) / 4);
  }
}

}  // namespace
}  // namespace nybble
