#pragma once

#include <string>

#include "format/checkpoint.h"

namespace nybble {

/// A magnitude that the layer's inputs should not reach, found without data. Behind an RMS norm it
/// is a bound: the root of the norm's width times its largest gain, rounded up to a power of two
/// times 2688. Elsewhere it is 2688, which is a guess.
float estimate_largest_input(const Checkpoint& checkpoint, const std::string& module);

}  // namespace nybble
