#pragma once

#include <string>

#include "core/thread_pool.h"
#include "format/checkpoint.h"

namespace nybble {

/// A magnitude that the layer's inputs should not reach, found without data. It is a bound, rounded
/// up to 2688 times a power of two, except for o_proj and routed experts' down_proj: they get 2688.
float estimate_largest_input(const Checkpoint& checkpoint, const std::string& module,
                             ThreadPool& threads);

}  // namespace nybble
