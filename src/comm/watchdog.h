#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace nybble {

/// What a rank says of itself in each heartbeat.
struct Pulse {
  /// With several threads, the last of their states here.
  enum class State : uint8_t {
    working,
    idle,        ///< it waits for an order
    obeying,     ///< one thread works, though another is idle
    collecting,  ///< it waits for the others' reports
    exchanging,  ///< it, or its GPU, waits for another's tensors
  };

  State state = State::working;
  int64_t waits_ended = 0;
  std::string error;  ///< that ended its latest call
};

inline auto fields(Pulse& pulse) {
  auto& [state, waits_ended, error] = pulse;
  return std::tie(state, waits_ended, error);
}

/// Decides from heartbeats whether a job can go on, and if not, which rank is the cause.
class Watchdog {
 public:
  static constexpr double kLongestSilence = 60;
  /// An error that every rank meets ends a call and not the job, so the others get this long.
  static constexpr double kSecondsToFailAlike = 5;

  /// `timeout`, in seconds, bounds a wait for another rank.
  Watchdog(int size, double timeout);

  /// Ranks are watched from when they have a name: "rank 2 (process 412 on node7)".
  void enlist(int rank, std::string name);
  const std::string& name(int rank) const { return ranks_[rank].name; }
  void heard_from(int rank) { ranks_[rank].silent = 0; }
  void note(int rank, Pulse pulse);

  /// Lets time pass, and gives the fault if there is one now.
  std::optional<std::string> advance(double seconds);

 private:
  struct Watched {
    std::string name;
    Pulse pulse;
    double silent = 0;
    double unchanged = 0;
  };

  /// The longest that any rank has now been in one wait of that kind.
  double longest(Pulse::State state) const;
  std::string names_of(Pulse::State state) const;

  double timeout_;
  std::vector<Watched> ranks_;
};

}  // namespace nybble
