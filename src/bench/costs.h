#pragma once

// The bytes and the arithmetic that a step cannot do without. Activations' traffic is not counted.

#include "bench/rig.h"
#include "bench/slice.h"

namespace nybble::bench {

/// Sequences of one length going through the model together.
struct Pass {
  int64_t sequences = 1;
  int64_t cached = 0;   ///< tokens of each that are in the cache already
  int64_t tokens = 0;   ///< of each
  int64_t outputs = 1;  ///< the tokens of each that need the last MLP and the head
};

/// Flops in one layer. Attention is counted in its absorbed form, over the selected keys.
double attention_flops(const ModelConfig& config, const Pass& pass);
double attention_gradient_flops(const ModelConfig& config, const Pass& pass);
double indexer_flops(const ModelConfig& config, const Pass& pass);

/// Assumes that routing is uniform. `adapter` may be null.
Cost forward_cost(const Slice& slice, const Adapter* adapter, const Pass& pass);

/// The forward pass, and the backward pass down to the first adapter. As in the trainer, that runs
/// each layer on its way again, except the last.
Cost training_cost(const Slice& slice, const Adapter& adapter, const Pass& pass);

}  // namespace nybble::bench
