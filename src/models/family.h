#pragma once

#include <vector>

#include "models/layer.h"
#include "nn/tensor_table.h"

namespace nybble {

/// What sets a family of models apart: its attention. The rest of the decoder is common.
struct Family {
  /// Adds one layer's attention tensors to the last block of the table.
  void (*add_tensors)(const ModelConfig& config, size_t layer, TensorTable& table);

  /// The widths of the parts that `attend` remembers.
  std::vector<int64_t> (*cache_widths)(const ModelConfig& config, size_t layer);

  /// From the normalized input to the attention's output. A layer that owns an indexer fills an
  /// absent `selection`, which it shares with the layers above that own none.
  Var (*attend)(const Layer& layer, const Var& x, Tensor& selection);
};

extern const Family kGlmFamily;    ///< latent attention: GLM and DeepSeek
extern const Family kLlamaFamily;  ///< grouped-query attention: Llama, Qwen and Granite

const Family& family_of(const ModelConfig& config);

/// The trunk's tensors. Those of prediction layers are among its spares.
TensorTable tensor_table(const ModelConfig& config);

/// One block: the first prediction layer, which follows the config's layers.
TensorTable prediction_table(const ModelConfig& config);

}  // namespace nybble
