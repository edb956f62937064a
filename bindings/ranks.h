#pragma once

#include "models/model.h"

namespace nybble {

/// The ranks that a model is loaded on, and how they divide it.
struct Division {
  Communicator ranks;
  Layout layout;
  int stages = 1;
};

/// `division` may be null, for one rank.
inline ModelOptions divided(ModelOptions options, const Division* division) {
  if (division != nullptr) {
    options.ranks = division->ranks;
    options.layout = division->layout;
    options.stages = division->stages;
  }
  return options;
}

}  // namespace nybble
