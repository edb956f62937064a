#pragma once

// Running a check on many random cases.

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <initializer_list>

#include "core/error.h"
#include "core/random.h"

namespace nybble {

/// Stops at the first seed that fails, and names it. NYBBLE_TEST_EFFORT multiplies `count`.
inline void for_seeds(uint64_t count, const std::function<void(Random&)>& check) {
  if (const char* effort = std::getenv("NYBBLE_TEST_EFFORT")) {
    count *= std::stoull(effort);
  }
  for (uint64_t seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(str("seed ", seed));
    Random random(seed);
    EXPECT_NO_THROW(check(random));
  }
}

inline bool chance(Random& random, int one_in) {
  return random.between(1, one_in) == 1;
}

template <typename T>
T pick(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random.between(0, static_cast<int>(choices.size()) - 1)];
}

}  // namespace nybble
