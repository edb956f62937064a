#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "games/level.h"
#include "games/world.h"

namespace nybble::platformer {

/// Buttons, one entry a turn, that reach the flag in time; nothing if the search finds no way.
/// The run is brisk but not the fastest, and each seed chooses differently among winning moves.
std::optional<std::vector<Buttons>> solve(const Level& level, uint64_t seed = 0);

}  // namespace nybble::platformer
