#pragma once

#include <vector>

#include "compress/derived.h"

namespace nybble {

/// New contents for some of a checkpoint's tensors.
struct Edit {
  std::vector<const StoredTensor*> tensors;  ///< one of a stack of experts must be alone
  /// Appends the new bytes of `tensors`, in that order, or those of `outputs` if there are any.
  std::function<Figures(ShardWriter&)> write;
  std::vector<TensorHeader> outputs;  ///< optional: what is written in their place
};

/// The steps that copy a checkpoint with some tensors edited. The others keep their bytes, and all
/// keep the names and shapes that their files give them, so stacked experts stay stacked. A step's
/// figures are those of its edits, end to end. An edit may add tensors and replace none.
std::vector<WriteStep> rewrite_steps(const Checkpoint& source, const std::vector<Edit>& edits);

}  // namespace nybble
