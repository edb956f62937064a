#pragma once

#include <cstdint>
#include <optional>

#include "autograd/tape.h"
#include "models/config.h"
#include "nn/weight_layout.h"

namespace nybble {

/// What a model keeps where. None of it changes a result; docs/streaming.md has the defaults.
struct MemoryOptions {
  WeightLimits weights;
  std::optional<Offload> offload;
  int64_t sweep_tokens = 0;  ///< that go through a layer before the next; zero chooses
};

/// The same with the choices made.
struct MemoryUse {
  bool streamed = false;  ///< the weights
  Offload offload;
  int64_t sweep_tokens = 0;

  /// Whether work goes layer by layer over many micro-batches.
  bool sweeps() const {
    return streamed || offload.activations || offload.gradients || offload.adapter;
  }
};

/// What training keeps of a token between its two passes.
int64_t saved_bytes_per_token(const ModelConfig& config, DType activations);

/// For a model whose weights have been loaded.
MemoryUse choose_memory_use(const MemoryOptions& options, const ModelConfig& config,
                            const Context& ctx, bool streamed);

}  // namespace nybble
