#pragma once

#include <string>
#include <vector>

namespace nybble {

/// The same in processes that can share memory, and in no others.
std::string machine_identity();

/// The cores that this process may use: at least one.
std::vector<int> usable_cores();

}  // namespace nybble
