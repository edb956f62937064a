#pragma once

#include <functional>
#include <span>

#include "engine/step.h"

namespace nybble {

/// One engine step among replicas whose experts serve each other. All must run a pass together and
/// with the same adapters, so there is one pass for each list of adapters that a replica wants. In
/// the passes that are not its own, a replica runs an empty batch.
///
/// `step` is null if this replica has none; otherwise `run` is called once, and runs its pass.
/// `adapters` are the engine's, the same on every rank. Returns whether any replica is `busy`.
bool take_turns(const Model& model, const KvCache& cache, std::span<const SharedAdapter> adapters,
                const Step* step, bool busy, const std::function<void()>& run);

}  // namespace nybble
