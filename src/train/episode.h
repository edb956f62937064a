#pragma once

#include <vector>

#include "engine/request.h"
#include "engine/scoring.h"

namespace nybble {

struct Turn {
  std::vector<Token> prompt;  ///< all that the model saw
  Scored completion;
};

struct Episode {
  std::vector<Turn> turns;
  double reward = 0;
  bool truncated = false;  ///< it was cut off at a limit
};

/// Episodes that began from the same prompt.
using Group = std::vector<Episode>;

/// A sequence whose targets are the model's own tokens.
struct Trajectory {
  Example example;
  std::vector<float> sampled;  ///< the sampler's log-probability of each target
};

/// A turn whose prompt continues the turn before it joins that one's sequence, so a conversation is
/// run once. Turns with no sampled token are left out.
std::vector<Trajectory> trajectories_of(const Episode& episode);

}  // namespace nybble
