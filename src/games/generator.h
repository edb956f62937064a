#pragma once

#include <cstdint>

#include "games/level.h"

namespace nybble::platformer {

struct LevelOptions {
  int length = 80;        ///< in columns, from 48 to 1000
  int difficulty = 2;     ///< 1 to 4; 4 is for the courses of course.h
  bool held_out = false;  ///< a hash of a level's text puts it on one side of this for good
};

/// A level that the solver has finished, and that no single move repeated for ever does. Up to
/// difficulty 3 it has a pit, a pipe, stairs and an enemy at least.
Level generate_level(uint64_t seed, const LevelOptions& options = {});

}  // namespace nybble::platformer
