#pragma once

#include <memory>

#include "comm/communicator.h"

namespace nybble {

/// One rank of `size` whose traffic is counted and not sent, to measure its share of a job alone.
/// Each other rank seems to do what this one does: it returns what it is sent in the same exchange,
/// repeated or cut to the size expected, and zeros if it is sent nothing.
Communicator silent_communicator(int rank, int size, const std::shared_ptr<Backend>& backend);

}  // namespace nybble
