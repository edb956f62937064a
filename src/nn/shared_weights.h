#pragma once

#include <memory>

#include "nn/weights.h"

namespace nybble {

/// Another model's frozen weights on the same back end, and what they were loaded from.
struct Donor {
  const WeightStore* weights = nullptr;
  const Checkpoint* checkpoint = nullptr;
  const TensorTable* table = nullptr;
};

/// Loads every block once, like `load_resident`, with two options.
///
/// With a `donor`, a matrix whose stored bytes are those of the donor's is not loaded again, and
/// nor are experts that are all among the donor's, in any order: so a pruned copy holds little but
/// its routers. The store keeps what it shares alive, and counts only its own bytes.
///
/// With `routers`, the routers' matrices become parameters of that set.
std::unique_ptr<WeightStore> load_shared(Backend& backend, const Checkpoint& checkpoint,
                                         const TensorTable& table, const Donor* donor,
                                         Parameters* routers);

}  // namespace nybble
