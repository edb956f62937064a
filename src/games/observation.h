#pragma once

#include <string>
#include <string_view>

#include "games/level.h"
#include "games/world.h"

namespace nybble::platformer {

/// The game and its wording, explained to a player who has never seen it.
std::string_view rules();

/// The player's motion, then the terrain and the enemies in sight, nearest first:
///
///   Running right. On the ground. Pit in 2, 3 wide. Pipe in 9, 2 high. Enemy in 7, coming.
///
/// Trained adapters depend on this wording.
std::string describe(const Level& level, const World& world);

}  // namespace nybble::platformer
