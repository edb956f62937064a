#pragma once

// For kernels that work on one row of activations at a time, in plain loops.

#include <algorithm>
#include <cmath>
#include <span>

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {

/// A copy in f32, which lasts until this thread's next.
inline std::span<float> widened(const Kernels& kernels, const Tensor& x, int64_t row) {
  thread_local Scratch memory;
  float* values = memory.get(x.cols());
  kernels.rows->convert({1, x.cols()}, window(x, row), window(values, x.cols()));
  return {values, static_cast<size_t>(x.cols())};
}

/// Skips NaN.
inline float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::abs(value));
  }
  return largest;
}

}  // namespace nybble::cpu
