#pragma once

#include <string>

#include "models/config.h"
#include "nn/batch.h"
#include "nn/modules.h"
#include "ops/collectives.h"

namespace nybble {

/// One run of one decoder layer. Its input and its output are this rank's `rows`.
struct Layer {
  const Context& ctx;
  const ModelConfig& config;  ///< with this rank's heads: see held_config
  const Shard& shard;
  const Batch& batch;
  const Tensor& angles;  ///< the batch's rotary table
  size_t index;
  Modules modules;  ///< for all of the rows
  RowShares rows{shard.tensor, batch.tokens.size()};

  /// The same layer for weights that every rank holds whole, and applies to its own rows.
  Layer on_own_rows() const;

  /// From all rows, through a linear layer whose input the ranks divide, to this rank's rows.
  Var summed(Linear linear, const Var& x) const;

  Var linear(const std::string& name, const Var& x) const { return modules.linear(name)(ctx, x); }

  Var remember(size_t part, const Var& fresh) const {
    return batch.remember(ctx, index, part, fresh);
  }

  Var remember(size_t part, const Columns& left, const Columns& right = {}) const {
    return batch.remember(ctx, index, part, left, right);
  }

  Var recall(size_t part, const Var& remembered, const Tensor& selection = {}) const {
    return batch.recall(ctx, part, remembered, selection);
  }
};

}  // namespace nybble
