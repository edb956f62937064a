// Every fallback here is the default of the model type's class in transformers 5.17.
#include "models/config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "format/files.h"
#include "format/settings.h"
#include "models/config_checks.h"
#include "models/glm_config.h"
#include "models/rope_config.h"

namespace nybble {
namespace {

struct Defaults {
  std::string_view model_type;
  int64_t vocabulary;
  int64_t hidden;
  int64_t dense_width;
  int64_t layers;
  int64_t heads;
  int64_t key_heads;  ///< zero: as many as the heads
  int64_t head_dim;   ///< zero: the hidden size over the heads
  int64_t max_positions;
  double norm_epsilon;
};

constexpr std::array<Defaults, 9> kDefaults = {{
    {"glm_moe_dsa", 154880, 6144, 12288, 78, 64, 0, 0, 202752, 1e-5},
    {"glm4_moe_lite", 154880, 2048, 10240, 47, 20, 0, 0, 202752, 1e-5},
    {"deepseek_v3", 129280, 7168, 18432, 61, 128, 0, 0, 4096, 1e-6},
    {"deepseek_v32", 129280, 7168, 18432, 61, 128, 0, 0, 163840, 1e-6},
    {"llama", 32000, 4096, 11008, 32, 32, 0, 0, 2048, 1e-6},
    {"qwen2", 151936, 4096, 22016, 32, 32, 32, 0, 32768, 1e-6},
    {"qwen3", 151936, 4096, 22016, 32, 32, 32, 128, 32768, 1e-6},
    {"qwen3_moe", 151936, 2048, 6144, 24, 32, 4, 0, 32768, 1e-6},
    {"granitemoe", 32000, 4096, 11008, 32, 32, 0, 0, 2048, 1e-6},
}};

const Defaults& defaults_for(const Settings& file) {
  const std::string type = file.text("model_type", "");
  const auto found = std::ranges::find(kDefaults, type, &Defaults::model_type);
  std::string known;
  for (const Defaults& each : kDefaults) {
    known += str(known.empty() ? "" : ", ", each.model_type);
  }
  file.check(found != kDefaults.end(), "model_type", "nybble runs ", known);
  return *found;
}

void read_grouped_attention(const Settings& file, const Defaults& defaults, ModelConfig& config) {
  const std::string& type = config.model_type;
  const bool as_heads = defaults.key_heads == 0 || file.is_null("num_key_value_heads");
  const bool bias = type != "qwen2" && file.flag("attention_bias", false);
  const GroupedConfig grouped = {
      .key_heads =
          file.integer("num_key_value_heads", as_heads ? config.heads : defaults.key_heads),
      .head_dim =
          read_width(file, "head_dim",
                     defaults.head_dim > 0 ? defaults.head_dim : config.hidden / config.heads),
      .head_norms = type.starts_with("qwen3"),
      .qkv_bias = type == "qwen2" || bias,
      .output_bias = bias};
  file.check(config.heads % grouped.key_heads == 0, "num_key_value_heads", "the ", config.heads,
             " heads do not divide into ", grouped.key_heads, " groups");
  config.grouped = grouped;
  config.softmax_scale = static_cast<float>(1 / std::sqrt(static_cast<double>(grouped.head_dim)));
  config.rope = read_rope_config(file, grouped.head_dim, config.max_positions);
}

void refuse_sliding_windows(const Settings& file, const ModelConfig& config) {
  for (const std::string& kind : file.texts("layer_types")) {
    file.check(kind == (config.indexer ? "deepseek_sparse_attention" : "full_attention"),
               "layer_types", kind, " is not supported");
  }
  if (config.model_type.starts_with("qwen") && file.flag("use_sliding_window", false) &&
      !file.is_null("sliding_window")) {
    const bool reaches_no_layer =
        config.model_type != "qwen3_moe" &&
        (file.has("layer_types") || file.integer("max_window_layers", 28, 0) >= config.layers);
    file.check(reaches_no_layer, "use_sliding_window", "sliding windows are not supported");
  }
}

MixtureConfig read_qwen_mixture(const Settings& file, int64_t layers) {
  MixtureConfig mixture;
  mixture.experts = file.integer("num_local_experts", file.integer("num_experts", 128, 0), 0);
  mixture.width = read_width(file, "moe_intermediate_size", 768);
  mixture.rule = {.top_k = file.integer("num_experts_per_tok", 8),
                  .normalize = file.flag("norm_topk_prob", false)};
  const int64_t period = file.integer("decoder_sparse_step", 1);
  std::vector<int64_t> dense = file.integers("mlp_only_layers");
  std::ranges::sort(dense);
  for (int64_t layer = 0; layer < layers; ++layer) {
    mixture.layers.push_back(mixture.experts > 0 && (layer + 1) % period == 0 &&
                             !std::ranges::binary_search(dense, layer));
  }
  if (mixture.experts > 0) {
    check_router(file, mixture);
  }
  return mixture;
}

/// Granite multiplies its embeddings by e, and what each layer adds to them by r. Only norms read
/// that sum, so it is kept divided by e: the layers add r / e of their outputs, and the norms'
/// epsilon shrinks by e².
void read_granite(const Settings& file, ModelConfig& config) {
  file.check(!file.flag("attention_bias", false), "attention_bias",
             "granitemoe with biases is not supported");
  const double embedding = file.positive("embedding_multiplier", 1);
  const auto residual = static_cast<float>(file.positive("residual_multiplier", 1) / embedding);
  config.norm_epsilon = static_cast<float>(config.norm_epsilon / (embedding * embedding));
  config.softmax_scale = static_cast<float>(file.positive("attention_multiplier", 1));
  config.attention_output_scale = residual;
  config.logit_scale = static_cast<float>(1 / file.positive("logits_scaling", 1));
  config.mixture = {.experts = file.integer("num_local_experts", 8),
                    .width = config.dense_width,
                    .granite_layout = true,
                    .rule = {.top_k = file.integer("num_experts_per_tok", 2),
                             .normalize = true,
                             .scale = residual},
                    .layers = std::vector(config.layers, true)};
  check_router(file, config.mixture);
}

/// Settings that are each within range may still overflow together.
void require_finite_factors(const ModelConfig& config, const std::filesystem::path& file) {
  const auto is_finite = [](float value) { return std::isfinite(value); };
  const std::vector<float>& frequencies = config.rope.frequencies;
  require(std::ranges::all_of(frequencies, is_finite) && is_finite(config.rope.magnitude) &&
              is_finite(config.softmax_scale),
          file.string(), ": rope_theta and the rotary scaling give values that are not finite");
  require(is_finite(config.norm_epsilon) && is_finite(config.logit_scale) &&
              is_finite(config.attention_output_scale),
          file.string(), ": embedding_multiplier or logits_scaling is too small to divide by");
}

}  // namespace

ModelConfig with_prediction_layer(ModelConfig config) {
  config.layers += 1;
  config.mixture.layers.push_back(config.mixture.experts > 0);
  if (config.indexer) {
    config.indexer->owners.push_back(true);
  }
  return config;
}

ModelConfig read_model_config(const std::filesystem::path& folder) {
  require(is_present(folder), folder.string(), " does not exist");
  require(is_present(folder / "config.json"), folder.string(),
          is_present(folder / "adapter_config.json") ? " is an adapter, not a model"
                                                     : " is not a model: it has no config.json");
  const Settings file(folder / "config.json");
  const Defaults& defaults = defaults_for(file);
  const std::string activation = file.text("hidden_act", "silu");
  file.check(activation == "silu" || activation == "swish", "hidden_act", "only silu is supported");

  ModelConfig config;
  config.model_type = defaults.model_type;
  config.vocabulary = file.integer("vocab_size", defaults.vocabulary, 1, kLargestVocabulary);
  config.hidden = read_width(file, "hidden_size", defaults.hidden);
  config.layers = file.integer("num_hidden_layers", defaults.layers);
  config.prediction_layers = file.integer("num_nextn_predict_layers", 0, 0);
  file.check(config.layers + config.prediction_layers <= kMostLayers, "num_hidden_layers",
             "a model may have ", kMostLayers, " layers in all");
  config.max_positions = file.integer("max_position_embeddings", defaults.max_positions);
  config.heads = file.integer("num_attention_heads", defaults.heads, 1, kMostHeads);
  config.dense_width = read_width(file, "intermediate_size", defaults.dense_width);
  config.norm_epsilon = static_cast<float>(file.positive("rms_norm_eps", defaults.norm_epsilon));
  config.initializer_range = static_cast<float>(file.number("initializer_range", 0.02));
  config.tied_head = file.flag("tie_word_embeddings", false);
  config.mlp_bias = config.model_type == "llama" && file.flag("mlp_bias", false);
  config.mixture.layers.resize(config.layers, false);

  if (is_glm_family(config.model_type)) {
    read_glm_config(file, config);
  } else {
    read_grouped_attention(file, defaults, config);
    if (config.model_type == "qwen3_moe") {
      config.mixture = read_qwen_mixture(file, config.layers);
    } else if (config.model_type == "granitemoe") {
      read_granite(file, config);
    }
  }
  refuse_sliding_windows(file, config);
  require_finite_factors(config, folder / "config.json");
  config.max_positions = extended_positions(file, config.max_positions);
  return config;
}

}  // namespace nybble
