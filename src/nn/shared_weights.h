#pragma once

#include <memory>
#include <vector>

#include "nn/weights.h"

namespace nybble {

/// Another model's frozen weights on the same back end, and what they were loaded from.
struct Donor {
  const WeightStore* weights = nullptr;
  const Checkpoint* checkpoint = nullptr;
  const TensorTable* table = nullptr;
};

/// A way to load every block once, like `load_resident`, with two options.
///
/// With a `donor`, a matrix whose stored bytes are those of the donor's is not loaded again, and
/// nor are experts that are all among the donor's, in any order: so a pruned copy holds little but
/// its routers. The store keeps what it shares alive, and counts only its own bytes.
///
/// With `routers`, the routers' matrices become parameters of that set.
class SharedLoad {
 public:
  /// Finds what the donor can lend. All but the donor must outlive it.
  SharedLoad(Backend& backend, const Checkpoint& checkpoint, const TensorTable& table,
             const Donor* donor, Parameters* routers);

  /// The tensors that are not lent.
  const TensorTable& own() const { return own_; }
  std::unique_ptr<WeightStore> load() const;

 private:
  struct Borrowed {
    Block block;
    int64_t bytes = 0;  ///< of it that the donor holds
  };

  Backend& backend_;
  const Checkpoint& checkpoint_;
  Parameters* routers_;
  TensorTable own_;
  std::vector<Borrowed> borrowed_;
};

}  // namespace nybble
