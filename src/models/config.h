#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "backend/arguments.h"

namespace nybble {

struct RopeConfig {
  std::vector<float> frequencies;  ///< one for each rotated pair, after any long-context scaling
  float magnitude = 1;             ///< multiplies the cosines and sines
  bool interleaved = false;
};

/// Grouped-query attention.
struct GroupedConfig {
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  bool head_norms = false;  ///< q_norm and k_norm
  bool qkv_bias = false;
  bool output_bias = false;
};

/// Multi-head latent attention.
struct LatentConfig {
  int64_t query_rank = 0;  ///< zero: queries come straight from the input, through q_proj
  int64_t key_rank = 0;
  int64_t nope_dim = 0;
  int64_t rope_dim = 0;
  int64_t value_dim = 0;
  float norm_epsilon = 0;  ///< of the two latent norms
};

struct IndexerConfig {
  int64_t heads = 0;
  int64_t dim = 0;
  int64_t top_k = 0;
  bool interleaved = false;
  std::vector<bool> owners;       ///< by layer; the others reuse the selection of the owner below
  bool shared_by_drafts = false;  ///< a chain of drafts reuses its first step's selection
};

struct MixtureConfig {
  int64_t experts = 0;
  int64_t width = 0;
  int64_t shared_width = 0;  ///< zero: no shared expert
  bool selection_bias = false;
  bool granite_layout = false;  ///< Granite's names, and its experts stacked in 3-D tensors
  RouterRule rule;
  std::vector<bool> layers;  ///< by layer, even in a dense model; the others have a dense MLP
};

/// A config.json, checked, with transformers' defaults filled in.
struct ModelConfig {
  std::string model_type;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t layers = 0;
  int64_t prediction_layers = 0;  ///< multi-token prediction layers, stored after the others
  int64_t max_positions = 0;
  int64_t heads = 0;
  int64_t dense_width = 0;
  float norm_epsilon = 0;
  float softmax_scale = 0;
  float attention_output_scale = 1;
  float logit_scale = 1;
  float initializer_range = 0;
  bool tied_head = false;
  bool mlp_bias = false;
  RopeConfig rope;
  MixtureConfig mixture;
  std::optional<GroupedConfig> grouped;  ///< the Llama family
  std::optional<LatentConfig> latent;    ///< the GLM family
  std::optional<IndexerConfig> indexer;  ///< glm_moe_dsa and deepseek_v32
};

/// The same model with its first prediction layer as one more decoder layer.
ModelConfig with_prediction_layer(ModelConfig config);

/// Reads `folder`/config.json. A setting that would change the results and that nybble does not
/// implement is an error that names it.
ModelConfig read_model_config(const std::filesystem::path& folder);

}  // namespace nybble
