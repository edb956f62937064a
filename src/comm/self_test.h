#pragma once

#include "comm/communicator.h"

namespace nybble {

/// Runs each kind of collective on values that every rank can work out alone, and fails on all
/// ranks if any gets a wrong bit. Returns the rate of a large sum, in bytes of its term a second.
double self_test(const Communicator& ranks);

}  // namespace nybble
