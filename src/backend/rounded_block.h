#pragma once

#include "format/codecs.h"

namespace nybble {

/// How W4A4 kernels round 16 activations, given their largest magnitude and the layer's input
/// scale.
class RoundedBlock {
 public:
  constexpr RoundedBlock(float largest, float input_scale)
      : wanted_(largest / (kE2m1Max * input_scale)),
        block_scale_(e4m3_to_float(float_to_e4m3(wanted_))),
        step_(block_scale_ * input_scale) {}

  constexpr bool saturated() const { return wanted_ > kE4m3Max; }

  /// The nearest code times the block's scale. A NaN stays one.
  constexpr float operator()(float value) const {
    if (step_ == 0 || value != value) {
      return value * 0;
    }
    const int code = float_to_e2m1(value / step_);
    const int steps = code % 8;
    const int halves = steps < 4 ? steps : (2 + steps % 2) << (steps / 2 - 1);
    return static_cast<float>(code < 8 ? halves : -halves) * 0.5F * block_scale_;
  }

 private:
  float wanted_;
  float block_scale_;
  float step_;
};

}  // namespace nybble
