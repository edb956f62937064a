#pragma once

// The second half of a layer in every family: a gated MLP, or a mixture of them.

#include "models/layer.h"
#include "nn/tensor_table.h"

namespace nybble {

void add_feed_forward_tensors(const ModelConfig& config, size_t layer, BlockSpec& block);

/// The result for the normalized input x, plus `residual`.
Var feed_forward(const Layer& layer, const Var& x, const Var& residual);

}  // namespace nybble
