#pragma once

// A check that time grows with the size of a job, and not with its square.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <limits>

namespace nybble {

/// `prepare(size)` returns the job. Ten times the size may take forty times the processor's time,
/// which leaves room for its caches; a quadratic job takes a hundred.
template <typename Prepare>
void expect_linear(int64_t size, const Prepare& prepare) {
  constexpr double kMostGrowth = 40;
  const auto time_of = [](const auto& job) {
    const std::clock_t start = std::clock();
    job();
    return static_cast<double>(std::clock() - start);
  };
  const auto small = prepare(size);
  const auto large = prepare(10 * size);
  double growth = std::numeric_limits<double>::infinity();
  for (int attempt = 0; attempt < 3 && growth > kMostGrowth; ++attempt) {
    const double once = std::min(time_of(small), time_of(small));
    growth = time_of(large) / once;
  }
  EXPECT_LE(growth, kMostGrowth);
}

}  // namespace nybble
