#pragma once

#include "bench/parts.h"

namespace nybble::bench {

// The whole model on one device, with its weights streamed within the rig's `memory`.

/// A case's tokens are those of a step, and its context is the length of each sequence.
void time_streamed_training(const Rig& rig, const Case& work, const Report& report);
/// They are episodes, and the prompt's length. Replies are half as long.
void time_streamed_rl(const Rig& rig, const Case& work, const Report& report);
/// They are streams, and the prompts' length.
void time_streamed_decode(const Rig& rig, const Case& work, const Report& report);

}  // namespace nybble::bench
