#pragma once

#include <string>

#include "models/config.h"
#include "nn/batch.h"
#include "nn/modules.h"

namespace nybble {

/// One run of one decoder layer.
struct Layer {
  const Context& ctx;
  const ModelConfig& config;
  const Batch& batch;
  const Tensor& angles;  ///< the batch's rotary table
  size_t index;
  Modules modules;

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
