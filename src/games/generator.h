#pragma once

#include <cstdint>

#include "games/level.h"

namespace nybble::platformer {

struct LevelOptions {
  int length = 80;        ///< in columns, from 48 to 1000
  int difficulty = 2;     ///< 1, 2 or 3
  bool held_out = false;  ///< a hash of a level's text puts it on one side of this for good
};

/// A level with a pit, a pipe, stairs and an enemy at least. The solver has finished it, and no
/// single move repeated for ever does.
Level generate_level(uint64_t seed, const LevelOptions& options = {});

}  // namespace nybble::platformer
