// Every fallback here is the default of the model type's class in transformers 5.17.
#include "models/config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "format/files.h"
#include "format/matrix.h"
#include "format/settings.h"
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

constexpr std::array<Defaults, 5> kDefaults = {{
    {"glm_moe_dsa", 154880, 6144, 12288, 78, 64, 0, 0, 202752, 1e-5},
    {"llama", 32000, 4096, 11008, 32, 32, 0, 0, 2048, 1e-6},
    {"qwen2", 151936, 4096, 22016, 32, 32, 32, 0, 32768, 1e-6},
    {"qwen3", 151936, 4096, 22016, 32, 32, 32, 128, 32768, 1e-6},
    {"qwen3_moe", 151936, 2048, 6144, 24, 32, 4, 0, 32768, 1e-6},
}};

constexpr int64_t kMostLayers = 10'000;

const Defaults& defaults_for(const Settings& file) {
  const std::string type = file.text("model_type", "");
  const auto found = std::ranges::find(kDefaults, type, &Defaults::model_type);
  file.check(found != kDefaults.end(), "model_type",
             "nybble runs glm_moe_dsa, llama, qwen2, qwen3 and qwen3_moe");
  return *found;
}

int64_t width(const Settings& file, const std::string& key, int64_t fallback) {
  const int64_t value = file.integer(key, fallback);
  file.check(value > 0 && value % kNvfp4Block == 0, key, "widths must be multiples of ",
             kNvfp4Block, ", and this one is ", value);
  return value;
}

void require_text(const Settings& file, const std::string& key, const std::string& only) {
  file.check(file.text(key, only) == only, key, "only ", only, " is supported");
}

/// For each layer, whether `kinds` calls it `yes` rather than `no`.
std::vector<bool> by_layer(const Settings& file, const std::string& key,
                           const std::vector<std::string>& kinds, int64_t layers,
                           const std::string& yes, const std::string& no) {
  // Like transformers, allow the list of a deeper model that this one was cut from.
  file.check(std::ssize(kinds) >= layers, key, "it describes ", kinds.size(), " of ", layers,
             " layers");
  std::vector<bool> flags;
  for (int64_t layer = 0; layer < layers; ++layer) {
    file.check(kinds[layer] == yes || kinds[layer] == no, key, "expected ", yes, " or ", no,
               " for layer ", layer);
    flags.push_back(kinds[layer] == yes);
  }
  return flags;
}

std::vector<bool> indexer_owners(const Settings& file, int64_t layers) {
  const std::string key = file.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  std::vector<bool> owners;
  if (key == "index_topk_pattern" && file.is_text(key)) {
    std::vector<std::string> letters;
    for (const char letter : file.text(key, "")) {
      letters.emplace_back(1, letter);
    }
    owners = by_layer(file, key, letters, layers, "F", "S");
  } else if (file.has(key)) {
    owners = by_layer(file, key, file.texts(key), layers, "full", "shared");
  } else {
    const int64_t period = std::max<int64_t>(file.integer("index_topk_freq", 1, 0), 1);
    const int64_t offset = file.integer("index_skip_topk_offset", 2, 0);
    for (int64_t layer = 0; layer < layers; ++layer) {
      owners.push_back(std::max<int64_t>(layer - offset + 1, 0) % period == 0);
    }
  }
  file.check(owners.front(), file.has(key) ? key : "index_skip_topk_offset",
             "layer 0 needs its own indexer, having none below it to share");
  return owners;
}

void read_latent_attention(const Settings& file, ModelConfig& config) {
  file.check(!file.flag("attention_bias", false), "attention_bias",
             "latent attention with biases is not supported");
  file.check(!file.is_null("q_lora_rank"), "q_lora_rank", "the indexer needs a query latent");
  const LatentConfig latent = {.query_rank = width(file, "q_lora_rank", 2048),
                               .key_rank = width(file, "kv_lora_rank", 512),
                               .nope_dim = width(file, "qk_nope_head_dim", 192),
                               .rope_dim = width(file, "qk_rope_head_dim", 64),
                               .value_dim = width(file, "v_head_dim", 256),
                               .norm_epsilon = config.norm_epsilon};
  config.latent = latent;
  config.softmax_scale =
      static_cast<float>(latent_softmax_gain(file) /
                         std::sqrt(static_cast<double>(latent.nope_dim + latent.rope_dim)));
  config.rope = read_rope_config(file, latent.rope_dim, config.max_positions);

  // transformers pairs adjacent dimensions whatever these two say, and other engines obey them, so
  // a checkpoint that turns one off has no single meaning.
  for (const char* key : {"rope_interleave", "indexer_rope_interleave"}) {
    file.check(file.flag(key, true), key, "glm_moe_dsa always rotates adjacent pairs");
  }
  config.rope.interleaved = true;
  const IndexerConfig indexer = {.heads = file.integer("index_n_heads", 32),
                                 .dim = width(file, "index_head_dim", 128),
                                 .top_k = file.integer("index_topk", 2048),
                                 .interleaved = true,
                                 .owners = indexer_owners(file, config.layers)};
  file.check(indexer.dim >= latent.rope_dim, "index_head_dim", "it is less than qk_rope_head_dim");
  config.indexer = indexer;
}

void read_grouped_attention(const Settings& file, const Defaults& defaults, ModelConfig& config) {
  const std::string& type = config.model_type;
  const bool as_heads = defaults.key_heads == 0 || file.is_null("num_key_value_heads");
  const bool bias = type != "qwen2" && file.flag("attention_bias", false);
  const GroupedConfig grouped = {
      .key_heads =
          file.integer("num_key_value_heads", as_heads ? config.heads : defaults.key_heads),
      .head_dim = width(file, "head_dim",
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
    file.check(kind == (config.latent ? "deepseek_sparse_attention" : "full_attention"),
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

void check_router(const Settings& file, const MixtureConfig& mixture) {
  const RouterRule& rule = mixture.rule;
  const int64_t group_size = mixture.experts / rule.groups;
  file.check(mixture.experts % rule.groups == 0 && (rule.groups == 1 || group_size >= 2), "n_group",
             "the ", mixture.experts, " experts do not form that many equal groups of two or more");
  file.check(rule.kept_groups <= rule.groups, "topk_group", "it exceeds n_group");
  file.check(rule.top_k <= group_size * rule.kept_groups, "num_experts_per_tok",
             "a token has only ", group_size * rule.kept_groups, " experts to choose from");
}

MixtureConfig read_glm_mixture(const Settings& file, int64_t layers) {
  require_text(file, "scoring_func", "sigmoid");
  require_text(file, "topk_method", "noaux_tc");
  MixtureConfig mixture;
  mixture.experts = file.integer(
      "num_local_experts", file.integer("num_experts", file.integer("n_routed_experts", 256)));
  mixture.width = width(file, "moe_intermediate_size", 2048);
  mixture.shared_width = mixture.width * file.integer("n_shared_experts", 1, 0);
  mixture.selection_bias = true;
  mixture.rule = {.top_k = file.integer("num_experts_per_tok", 8),
                  .sigmoid = true,
                  .normalize = file.flag("norm_topk_prob", true),
                  .scale = static_cast<float>(file.positive("routed_scaling_factor", 2.5)),
                  .groups = file.integer("n_group", 1),
                  .kept_groups = file.integer("topk_group", 1)};
  if (const char* key = "mlp_layer_types"; file.has(key)) {
    mixture.layers = by_layer(file, key, file.texts(key), layers, "sparse", "dense");
  } else {
    file.check(file.integer("moe_layer_freq", 1) == 1, "moe_layer_freq", "only 1 is supported");
    const int64_t dense_layers = file.integer("first_k_dense_replace", 3, 0);
    for (int64_t layer = 0; layer < layers; ++layer) {
      mixture.layers.push_back(layer >= dense_layers);
    }
  }
  check_router(file, mixture);
  return mixture;
}

MixtureConfig read_qwen_mixture(const Settings& file, int64_t layers) {
  MixtureConfig mixture;
  mixture.experts = file.integer("num_local_experts", file.integer("num_experts", 128, 0), 0);
  mixture.width = width(file, "moe_intermediate_size", 768);
  mixture.rule = {.top_k = file.integer("num_experts_per_tok", 8),
                  .normalize = file.flag("norm_topk_prob", false)};
  const int64_t period = file.integer("decoder_sparse_step", 1);
  const std::vector<int64_t> dense = file.integers("mlp_only_layers");
  for (int64_t layer = 0; layer < layers; ++layer) {
    mixture.layers.push_back(mixture.experts > 0 && (layer + 1) % period == 0 &&
                             std::ranges::find(dense, layer) == dense.end());
  }
  if (mixture.experts > 0) {
    check_router(file, mixture);
  }
  return mixture;
}

}  // namespace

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
  config.vocabulary = file.integer("vocab_size", defaults.vocabulary);
  config.hidden = width(file, "hidden_size", defaults.hidden);
  config.layers = file.integer("num_hidden_layers", defaults.layers);
  config.prediction_layers = file.integer("num_nextn_predict_layers", 0, 0);
  file.check(config.layers + config.prediction_layers <= kMostLayers, "num_hidden_layers",
             "a model may have ", kMostLayers, " layers in all");
  config.max_positions = file.integer("max_position_embeddings", defaults.max_positions);
  config.heads = file.integer("num_attention_heads", defaults.heads);
  config.dense_width = width(file, "intermediate_size", defaults.dense_width);
  config.norm_epsilon = static_cast<float>(file.positive("rms_norm_eps", defaults.norm_epsilon));
  config.initializer_range = static_cast<float>(file.number("initializer_range", 0.02));
  config.tied_head = file.flag("tie_word_embeddings", false);
  config.mlp_bias = config.model_type == "llama" && file.flag("mlp_bias", false);
  config.mixture.layers.resize(config.layers, false);

  if (config.model_type == "glm_moe_dsa") {
    read_latent_attention(file, config);
    config.mixture = read_glm_mixture(file, config.layers);
  } else {
    read_grouped_attention(file, defaults, config);
    if (config.model_type == "qwen3_moe") {
      config.mixture = read_qwen_mixture(file, config.layers);
    }
  }
  refuse_sliding_windows(file, config);
  config.max_positions = extended_positions(file, config.max_positions);
  return config;
}

}  // namespace nybble
