#pragma once

#include <cstdint>

namespace nybble {

/// What this process could still allocate, by the machine's memory and its control group's limit.
/// `held` stands in for the memory in use where the system does not report that.
int64_t available_host_bytes(int64_t held = 0);

}  // namespace nybble
