#include "comm/watchdog.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace nybble {

using State = Pulse::State;

Watchdog::Watchdog(int size, double timeout) : timeout_(timeout), ranks_(size) {}

void Watchdog::enlist(int rank, std::string name) {
  ranks_[rank] = {.name = std::move(name)};
}

void Watchdog::note(int rank, Pulse pulse) {
  Watched& watched = ranks_[rank];
  if (fields(pulse) != fields(watched.pulse)) {
    watched.unchanged = 0;
    watched.pulse = std::move(pulse);
  }
}

std::optional<std::string> Watchdog::advance(double seconds) {
  const double longest_silence = std::min(timeout_, kLongestSilence);
  bool all_heard = true;
  for (Watched& rank : ranks_) {
    if (rank.name.empty()) {
      continue;
    }
    rank.silent += seconds;
    rank.unchanged += seconds;
    if (rank.silent > longest_silence) {
      return str(rank.name, " has not answered for ", longest_silence, " s");
    }
    all_heard = all_heard && rank.silent < longest_silence / 2;
  }
  if (!all_heard) {
    return std::nullopt;  // its last pulse says nothing of it now
  }

  const double exchanging = longest(State::exchanging);
  for (const Watched& rank : ranks_) {
    if (!rank.pulse.error.empty() && std::min(rank.unchanged, exchanging) > kSecondsToFailAlike) {
      return str(rank.name, " failed: ", rank.pulse.error);
    }
  }
  if (std::max(exchanging, longest(State::collecting)) <= timeout_) {
    return std::nullopt;
  }
  const std::string limit = str(timeout_, " s (--dist-timeout)");
  for (const State state : {State::obeying, State::working, State::idle, State::collecting}) {
    if (const std::string names = names_of(state); !names.empty()) {
      return str(names, " is stuck: the others have waited for ", limit);
    }
  }
  return str("the ranks have waited for each other for ", limit,
             ", so the network between them has likely failed");
}

double Watchdog::longest(State state) const {
  double longest = 0;
  for (const Watched& rank : ranks_) {
    longest = std::max(longest, rank.pulse.state == state ? rank.unchanged : 0);
  }
  return longest;
}

std::string Watchdog::names_of(State state) const {
  std::string names;
  for (const Watched& rank : ranks_) {
    if (rank.pulse.state == state && !rank.name.empty()) {
      names += (names.empty() ? "" : " or ") + rank.name;
    }
  }
  return names;
}

}  // namespace nybble
