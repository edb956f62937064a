#pragma once

// The check that a job makes before it loads a weight.

#include <string>

#include "backend/devices.h"
#include "plan/planner.h"

namespace nybble::plan {

/// What one rank can have, now.
struct Room {
  bool gpu = false;
  bool unified = false;  ///< the device's memory is the host's, as the CPU's is
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
};

/// For each of the `local_ranks` that share this machine.
Room measure_room(const DeviceOptions& device, int local_ranks);

/// A job as its flags describe it. What `wishes` leaves open takes the engine's default.
struct Start {
  Job job;  ///< with sequences as long as they may be
  Wishes wishes;
  int ranks = 1;
  int64_t certain_tokens = 2;  ///< a sequence this long is sure to come
};

/// Fails with advice if the job cannot run whatever its data. If only its largest batches would not
/// fit, returns a warning with the same advice; and otherwise nothing.
std::string check_start(const Outline& outline, const Start& start, const Room& room);

}  // namespace nybble::plan
