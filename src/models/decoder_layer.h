#pragma once

#include "models/layer.h"

namespace nybble {

/// Attention and then the MLP, each added to its input. The config's last layer gives only the
/// batch's output rows. `selection` is as in Family::attend.
Var decoder_layer(const Layer& layer, const Var& input, Tensor& selection);

}  // namespace nybble
