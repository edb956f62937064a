#pragma once

#include <cstdint>
#include <optional>

#include "autograd/tape.h"
#include "comm/communicator.h"
#include "models/config.h"
#include "nn/weight_layout.h"

namespace nybble {

/// What a model keeps where. docs/reference/streaming.md has the defaults.
struct MemoryOptions {
  WeightLimits weights;
  std::optional<Offload> offload;
  int64_t sweep_tokens = 0;  ///< that go through a layer before the next; zero chooses
};

/// The same with the choices made.
struct MemoryUse {
  bool streamed = false;  ///< the weights, on any rank
  Offload offload;
  int64_t sweep_tokens = 0;
  bool exact = true;  ///< false if the CPU computes some of a device's experts

  /// Whether work goes layer by layer over many micro-batches.
  bool sweeps() const {
    return streamed || offload.activations || offload.gradients || offload.adapter;
  }
};

/// What training keeps of a token between its two passes.
int64_t saved_bytes_per_token(const ModelConfig& config, DType activations);

/// The limits, told how many of the ranks share this machine. Every rank calls it.
WeightLimits among(const Communicator& ranks, WeightLimits limits);

/// For a model whose weights have been loaded. Every rank calls it, and all get the same sweeps.
MemoryUse choose_memory_use(const MemoryOptions& options, const ModelConfig& config,
                            const Context& ctx, bool streamed, const Communicator& ranks = {});

}  // namespace nybble
