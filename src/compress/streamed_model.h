#pragma once

#include "models/model.h"

namespace nybble {

/// The options for a frozen model that keeps only the block of weights that it used last. Opening
/// it reads no weights. A forward pass loads every layer in turn, so it suits few and large
/// batches, and cannot serve an Engine, whose replayed steps need weights that stay put.
ModelOptions streamed(ModelOptions options);

}  // namespace nybble
