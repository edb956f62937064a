#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <string_view>

namespace nybble::plan {

/// What a stretch of time waits for.
enum class Limit : uint8_t { arithmetic, device_memory, launches, peer_link, host_link, disk };

constexpr std::array<std::string_view, 6> kLimitNames = {"arithmetic", "device_memory", "launches",
                                                         "peer_link",  "host_link",     "disk"};

/// Seconds, by what they wait for.
class Duration {
 public:
  Duration() = default;
  Duration(Limit limit, double seconds) { seconds_[static_cast<size_t>(limit)] = seconds; }

  double seconds() const { return std::accumulate(seconds_.begin(), seconds_.end(), 0.0); }
  double seconds(Limit limit) const { return seconds_[static_cast<size_t>(limit)]; }
  Limit bottleneck() const {
    return static_cast<Limit>(std::ranges::max_element(seconds_) - seconds_.begin());
  }

  Duration& operator+=(const Duration& other) {
    for (size_t index = 0; index < seconds_.size(); ++index) {
      seconds_[index] += other.seconds_[index];
    }
    return *this;
  }

  friend Duration operator+(Duration left, const Duration& right) { return left += right; }

  friend Duration operator*(double times, Duration duration) {
    for (double& seconds : duration.seconds_) {
      seconds *= times;
    }
    return duration;
  }

 private:
  std::array<double, kLimitNames.size()> seconds_{};
};

/// Of two things that happen at once.
inline Duration longer(const Duration& left, const Duration& right) {
  return left.seconds() >= right.seconds() ? left : right;
}

}  // namespace nybble::plan
