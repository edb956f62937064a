#pragma once

// GLM-5.2 with fewer layers and random weights.

#include <memory>
#include <string>
#include <vector>

#include "bench/random_data.h"
#include "models/model.h"

namespace nybble::bench {

struct Depth {
  int64_t layers = 1;
  int64_t dense_layers = 0;  ///< they come first, and the others have experts
};

struct Slice {
  /// Layers own indexers as GLM-5.2's first ones do. The routed experts are in NVFP4, and so are
  /// the matrices whose names end as one of `also` does. A `miniature` has tiny widths.
  Slice(Depth depth, std::vector<std::string> also, bool miniature);

  /// Makes it one rank's part of the model.
  void place(const Shard& rank);

  /// One of the table's matrices, whose `seed` is left for the caller.
  RandomWeight weight(const TensorSpec& tensor) const;
  int64_t bytes() const;

  ModelConfig config;
  TensorTable table;
  std::vector<std::string> also;
  Shard shard;
  bool quantized = true;  ///< else every matrix is in bf16
};

/// The embedding has a deviation of 1, which keeps tokens distinct and so routing close to uniform.
std::vector<HostMatrix> random_matrices(const RandomData& data, const RandomWeight& weight,
                                        Role role);

std::unique_ptr<Model> random_model(const Slice& slice, const std::shared_ptr<Backend>& backend,
                                    DType activations, const RandomData& data, uint64_t seed,
                                    const MemoryOptions& memory = {});

/// The multi-token prediction layer's weights, all in bf16 as in the published checkpoints.
std::unique_ptr<WeightStore> random_prediction_layer(Slice slice, Backend& backend,
                                                     const RandomData& data, uint64_t seed);

/// A trainable adapter in which both factors are random.
Adapter random_adapter(const Model& model, const RandomData& data, const AdapterOptions& options);

std::vector<Token> random_tokens(const ModelConfig& config, uint64_t seed, int64_t count);

}  // namespace nybble::bench
