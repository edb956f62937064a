#pragma once

// Chooses how to run a job on some hardware. docs/internals/planner.md has the method.

#include <optional>
#include <string>
#include <vector>

#include "plan/memory.h"
#include "plan/speed.h"

namespace nybble::plan {

/// What the caller has settled of a Setup. The planner chooses the rest.
struct Wishes {
  Layout layout{0, 0, 0};            ///< zeros are open
  std::optional<int64_t> sequences;  ///< for a server, of each replica
  std::optional<int64_t> batch_tokens;
  std::optional<int64_t> sweep_tokens;
  std::optional<int64_t> cache_tokens;
  std::optional<int64_t> weight_memory;
  std::optional<MomentStorage> moments;
  std::optional<Offload> offload;
};

struct Estimate {
  Setup setup;
  Memory memory;
  int64_t host_bytes = 0;  ///< of each machine: its ranks' parts, and the processes themselves
  std::string obstacle;    ///< empty if it fits
  bool tight = false;      ///< it fits, but leaves no margin for an estimate that is low
  Speed speed;             ///< only if it fits

  bool fits() const { return obstacle.empty(); }
};

/// The tokens that a step is for: all that are trained on, or those that are generated.
double tokens_per_second(const Job& job, const Estimate& estimate);

/// The fastest setup that fits the GPUs and the host, or else the one that comes closest.
Estimate best_setup(const Outline& outline, const Job& job, const Hardware& hardware,
                    const Wishes& wishes, bool streamed);

struct Plan {
  Estimate resident;
  Estimate streamed;
  bool streams = false;  ///< which of the two to use
  int64_t disk_bytes = 0;
  /// If the weights cannot be resident: a count of these GPUs, up to 64, on which they can.
  std::optional<int64_t> resident_gpus;

  const Estimate& chosen() const { return streams ? streamed : resident; }
};

Plan make_plan(const Outline& outline, const Job& job, const Hardware& hardware,
               const Wishes& wishes);

/// "74.3 GB"
std::string in_units(int64_t bytes);

}  // namespace nybble::plan
