#pragma once

#include <vector>

#include "nn/batch.h"
#include "nn/tensor_table.h"
#include "ops/matmul.h"

namespace nybble {

/// The embedding and the head, of which each rank of a tensor group holds some words.
class Vocabulary {
 public:
  Vocabulary(Backend& backend, const Shard& shard, const TensorSpec& embedding);

  /// This rank's rows of the batch.
  Var embed(const Context& ctx, const Matrix& table, const Tensor& tokens) const;
  /// From the logits of this rank's words to those of all.
  Var all_logits(const Context& ctx, const Var& own) const;

 private:
  Communicator group_;
  std::vector<int64_t> counts_;  ///< by rank
  Tensor holders_;               ///< i32, by word: its rank
  Tensor places_;                ///< i32, by word: its row here, or zero if it is elsewhere
};

}  // namespace nybble
