#pragma once

#include <map>
#include <vector>

#include "engine/runner.h"

namespace nybble {

/// A runner on each data-parallel replica, seen as one. Every rank makes the same calls and gets
/// all events, but only a request's own replica computes it and holds its keys.
class Replicas {
 public:
  Replicas(const Model& model, const EngineOptions& options, int64_t need);

  /// This replica's. Whatever is done to it must be done on every rank.
  Runner& runner() { return runner_; }
  const Runner& runner() const { return runner_; }

  /// The replica with the fewest tokens to its name takes it.
  void add(int64_t id, Request request, SharedAdapter adapter);
  bool idle() const { return alone() ? runner_.idle() : placed_.empty(); }
  std::vector<Event> take_events();
  /// As of the last `take_events`.
  RunnerStats stats() const { return alone() ? runner_.stats() : stats_; }

  /// Drops all requests and their events, and exchanges nothing.
  void abandon();

 private:
  struct Placed {
    int replica = 0;
    int64_t tokens = 0;
    SharedAdapter adapter;  ///< so that every rank keeps it equally long
  };

  bool alone() const { return group_.size() == 1; }

  Runner runner_;
  Communicator group_;
  std::map<int64_t, Placed> placed_;
  std::vector<int64_t> loads_;
  RunnerStats stats_;
};

}  // namespace nybble
