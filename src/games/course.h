#pragma once

#include <cstdint>
#include <string>

namespace nybble::platformer {

/// The text of a level in the manner of a console platformer's first world: open country, a cave
/// or treetops, ending in a tall staircase and the flag. It may have no way through.
std::string lay_out_course(uint64_t seed, int length);

}  // namespace nybble::platformer
