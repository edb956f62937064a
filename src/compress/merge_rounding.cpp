#include "compress/merge_rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/dtype.h"
#include "format/codecs.h"

namespace nybble {
namespace {

/// From here up, rounding to nearest is better: its squared error is half of random rounding's.
constexpr double kEnoughSurvived = 0.95;

struct E2m1 {
  static constexpr int kSign = 0x8;
  static constexpr int kLargest = 0x7;
  static float value(uint16_t code) { return e2m1_to_float(static_cast<uint8_t>(code)); }
  static uint16_t nearest(float value) { return float_to_e2m1(value); }
};

struct E4m3 {
  static constexpr int kSign = 0x80;
  static constexpr int kLargest = 0x7E;
  static float value(uint16_t code) { return e4m3_to_float(static_cast<uint8_t>(code)); }
  static uint16_t nearest(float value) { return float_to_e4m3(value); }
};

struct Bf16 {
  static constexpr int kSign = 0x8000;
  static constexpr int kLargest = 0x7F7F;
  static float value(uint16_t code) { return bf16_to_float(code); }
  static uint16_t nearest(float value) { return float_to_bf16(value); }
};

struct F16 {
  static constexpr int kSign = 0x8000;
  static constexpr int kLargest = 0x7BFF;
  static float value(uint16_t code) { return f16_to_float(code); }

  /// Ties go to the even code, and what is too large to infinity.
  static uint16_t nearest(float value) {
    const float size = std::min(std::abs(value), 0x1p16F);
    const auto bits = std::bit_cast<uint32_t>(size);
    // Next to one half, floats are spaced as F16's subnormals are, so the addition rounds.
    const uint32_t code = size < 0x1p-14F
                              ? std::bit_cast<uint32_t>(size + 0.5F) & 0x7FFU
                              : ((bits + 0xFFFU + ((bits >> 13) & 1U)) >> 13) - (112U << 10);
    return static_cast<uint16_t>(code | (std::signbit(value) ? kSign : 0));
  }
};

/// The code of the next value up or down, or the same one at the format's ends.
template <typename Format>
uint16_t neighbour(uint16_t code, bool up) {
  const int size = code & (Format::kSign - 1);
  const int place = ((code & Format::kSign) != 0 ? -size : size) + (up ? 1 : -1);
  if (std::abs(place) > Format::kLargest) {
    return code;
  }
  return static_cast<uint16_t>(place < 0 ? Format::kSign | -place : place);
}

}  // namespace

Survival& Survival::operator+=(const Survival& other) {
  update += other.update;
  change += other.change;
  overlap += other.overlap;
  weights += other.weights;
  return *this;
}

double Survival::survived() const {
  return update > 0 ? overlap / update : 1;
}

double Survival::noise() const {
  return update > 0 ? std::sqrt(std::max(0.0, change - survived() * overlap) / update) : 0;
}

double Survival::size() const {
  return weights > 0 ? std::sqrt(update / weights) : 0;
}

MergedRow::MergedRow(int64_t cols)
    : base(cols), update(cols), units(cols, 1), codes(cols), values_(cols) {}

Survival MergedRow::round(Grid grid, MergeRounding rounding, float dither) {
  switch (grid) {
    case Grid::e2m1:
      return round_in<E2m1>(rounding, dither);
    case Grid::e4m3:
      return round_in<E4m3>(rounding, dither);
    case Grid::bf16:
      return round_in<Bf16>(rounding, dither);
    default:
      return round_in<F16>(rounding, dither);
  }
}

Survival MergedRow::measure(std::span<const float> values) const {
  Survival sums;
  for (size_t col = 0; col < values.size(); ++col) {
    const double old = base[col];
    const double wanted = update[col];
    const double change = values[col] - old;
    sums += {wanted * wanted, change * change, wanted * change, old * old};
  }
  return sums;
}

template <typename Format>
Survival MergedRow::round_in(MergeRounding rounding, float dither) {
  for (size_t col = 0; col < codes.size(); ++col) {
    codes[col] = Format::nearest(units[col] > 0 ? (base[col] + update[col]) / units[col] : 0);
    values_[col] = Format::value(codes[col]) * units[col];
  }
  const Survival sums = measure(values_);
  if (rounding == MergeRounding::nearest || sums.survived() >= kEnoughSurvived) {
    return sums;
  }
  round_at_random<Format>(dither);
  return measure(values_);
}

/// Systematic sampling: the weights' chances to leave their nearest value are laid end to end, and
/// those leave that cover the points `dither` + n. Moving instead those that add the least error
/// would choose the same columns in every row of a low-rank update, and that error adds up.
template <typename Format>
void MergedRow::round_at_random(float dither) {
  double position = dither;
  for (size_t col = 0; col < codes.size(); ++col) {
    const float missing = (base[col] - values_[col]) + update[col];
    const uint16_t other = neighbour<Format>(codes[col], missing > 0);
    const float value = Format::value(other) * units[col];
    position += value != values_[col] ? missing / (value - values_[col]) : 0;
    if (position >= 1) {
      position -= 1;
      codes[col] = other;
      values_[col] = value;
    }
  }
}

}  // namespace nybble
