#pragma once

// Fitting a layout to a model.

#include "models/config.h"
#include "nn/tensor_table.h"

namespace nybble {

/// `wanted` with its zeros chosen: the experts are divided among the ranks of a tensor group, whole
/// if there are enough of them. If it cannot work on `ranks` ranks, fails naming one that can.
Layout fit_layout(const ModelConfig& config, const Layout& wanted, int ranks);

/// The model with the heads that one rank has.
ModelConfig held_config(ModelConfig config, const Layout& layout);

/// The same table with each tensor's placement, unless the rank is alone.
TensorTable placed(TensorTable table, const Shard& shard);

}  // namespace nybble
