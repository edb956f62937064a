#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace nybble {

/// Counter-based random bits: a pure function of a seed and a counter (SplitMix64's finalizer),
/// so a draw never depends on the order in which work was done. Also derives seeds from seeds.
constexpr uint64_t random_bits(uint64_t seed, uint64_t counter) {
  const auto mix = [](uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
    return x ^ (x >> 31);
  };
  return mix(mix(seed) + (counter + 1) * 0x9E3779B97F4A7C15ULL);
}

/// A seed for the thing called `name`.
constexpr uint64_t named_seed(uint64_t seed, std::string_view name) {
  for (const char letter : name) {
    seed = random_bits(seed, static_cast<unsigned char>(letter));
  }
  return seed;
}

/// Uniform in [0, 1).
constexpr float random_uniform(uint64_t seed, uint64_t counter) {
  return static_cast<float>(random_bits(seed, counter) >> 40) * 0x1p-24F;
}

/// Standard normal.
inline float random_normal(uint64_t seed, uint64_t counter) {
  const uint64_t bits = random_bits(seed, counter);
  const float radius = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
  const float turn = static_cast<float>(bits & 0xFFFFFFU) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
}

/// Successive draws from one seed.
class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  uint64_t bits() { return random_bits(seed_, counter_++); }
  float uniform() { return random_uniform(seed_, counter_++); }
  float normal() { return random_normal(seed_, counter_++); }

  /// Uniform from `low` to `high`, both included.
  int between(int low, int high) {
    return low + static_cast<int>(bits() % static_cast<uint64_t>(high - low + 1));
  }

 private:
  uint64_t seed_;
  uint64_t counter_ = 0;
};

}  // namespace nybble
