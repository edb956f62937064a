#pragma once

// The activations of a layer's two halves, on one rank. It follows src/models tensor by tensor, and
// tests/plan holds it to the arena's count.

#include "plan/hardware.h"
#include "plan/share.h"

namespace nybble::plan {

/// In bytes. The layer's input is not among them.
struct Footprint {
  int64_t forward = 0;   ///< the most that is alive in a pass with no tape
  int64_t saved = 0;     ///< what a tape keeps
  int64_t backward = 0;  ///< the most that the backward pass holds on top of that

  /// Read and written by the kernels between the products.
  int64_t forward_traffic = 0;
  int64_t backward_traffic = 0;

  int64_t tensor_exchange = 0;  ///< sent within the tensor group, in either direction
  int64_t expert_exchange = 0;  ///< sent to and from the experts' ranks, likewise
};

/// Whether the model's attention runs on Hopper's own kernels.
bool has_hopper_attention(const ModelConfig& config, const Gpu& gpu);

/// Whether the indexer has to choose among the keys.
bool selects_keys(const ModelConfig& config, const Pass& pass);

/// The rows that go through a layer's MLP: in the last layer, only the outputs.
int64_t mlp_rows(const ModelConfig& config, size_t layer, const Pass& pass);

/// The rows that a rank's experts take of that many tokens, if routing is even.
int64_t expert_rows(const Share& share, int64_t tokens);

/// A CPU is a Gpu of no bytes, whose kernels need no working memory.
Footprint attention_footprint(const Share& share, size_t layer, const Pass& pass, const Gpu& gpu);
Footprint mlp_footprint(const Share& share, size_t layer, const Pass& pass);

}  // namespace nybble::plan
