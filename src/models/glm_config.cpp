// Every fallback here is the default of the model type's class in transformers 5.17.
#include "models/glm_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "models/config_checks.h"
#include "models/rope_config.h"

namespace nybble {
namespace {

struct Defaults {
  std::string_view model_type;
  int64_t query_rank;
  int64_t nope_dim;
  int64_t value_dim;
  int64_t indexer_heads;  ///< zero: no indexer
  int64_t experts;
  int64_t expert_width;
  int64_t top_k;
  double gate_scale;
  int64_t groups;
  int64_t kept_groups;
};

constexpr std::array<Defaults, 4> kDefaults = {{
    {"glm_moe_dsa", 2048, 192, 256, 32, 256, 2048, 8, 2.5, 1, 1},
    {"glm4_moe_lite", 768, 192, 256, 0, 64, 1536, 4, 1.8, 1, 1},
    {"deepseek_v3", 1536, 128, 128, 0, 256, 2048, 8, 2.5, 8, 4},
    {"deepseek_v32", 1536, 128, 128, 64, 256, 2048, 8, 2.5, 8, 4},
}};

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

void read_attention(const Settings& file, const Defaults& defaults, ModelConfig& config) {
  file.check(!file.flag("attention_bias", false), "attention_bias",
             "latent attention with biases is not supported");
  const LatentConfig latent = {
      .query_rank =
          file.is_null("q_lora_rank") ? 0 : read_width(file, "q_lora_rank", defaults.query_rank),
      .key_rank = read_width(file, "kv_lora_rank", 512),
      .nope_dim = read_width(file, "qk_nope_head_dim", defaults.nope_dim),
      .rope_dim = read_width(file, "qk_rope_head_dim", 64),
      .value_dim = read_width(file, "v_head_dim", defaults.value_dim),
      .norm_epsilon = config.norm_epsilon};
  config.latent = latent;
  config.softmax_scale =
      static_cast<float>(latent_softmax_gain(file) /
                         std::sqrt(static_cast<double>(latent.nope_dim + latent.rope_dim)));
  config.rope = read_rope_config(file, latent.rope_dim, config.max_positions);
  config.rope.interleaved = file.flag("rope_interleave", true);
}

IndexerConfig read_indexer(const Settings& file, const Defaults& defaults,
                           const ModelConfig& config) {
  const LatentConfig& latent = config.latent.value();
  const bool glm = config.model_type == "glm_moe_dsa";
  IndexerConfig indexer = {
      .heads = file.integer("index_n_heads", defaults.indexer_heads, 1, kMostHeads),
      .dim = read_width(file, "index_head_dim", 128),
      .top_k = file.integer("index_topk", 2048, 1, kLargestWidth),
      .interleaved = glm,
      .owners = indexer_owners(file, config.layers),
      .shared_by_drafts = file.flag("index_share_for_mtp_iteration", false)};
  file.check(latent.query_rank > 0, "q_lora_rank", "the indexer needs a query latent");
  file.check(indexer.dim >= latent.rope_dim, "index_head_dim", "it is less than qk_rope_head_dim");

  // transformers ignores these settings and other engines obey them, so a checkpoint that changes
  // one has no single meaning.
  file.check(config.rope.interleaved, "rope_interleave", config.model_type,
             " always rotates adjacent pairs");
  file.check(file.flag("indexer_rope_interleave", glm) == glm, "indexer_rope_interleave",
             "the indexer of ", config.model_type, glm ? " always" : " never",
             " rotates adjacent pairs");
  file.check(glm || std::ranges::count(indexer.owners, false) == 0, "model_type",
             "only in glm_moe_dsa may layers share an indexer");
  return indexer;
}

std::vector<bool> mixture_layers(const Settings& file, const ModelConfig& config) {
  if (const char* key = "mlp_layer_types"; file.has(key)) {
    return by_layer(file, key, file.texts(key), config.layers, "sparse", "dense");
  }
  file.check(file.integer("moe_layer_freq", 1) == 1, "moe_layer_freq", "only 1 is supported");
  const int64_t dense_layers =
      config.model_type == "glm4_moe_lite" ? 1 : file.integer("first_k_dense_replace", 3, 0);
  std::vector<bool> layers(config.layers, true);
  std::fill_n(layers.begin(), std::min(dense_layers, config.layers), false);
  return layers;
}

MixtureConfig read_mixture(const Settings& file, const Defaults& defaults,
                           const ModelConfig& config) {
  require_text(file, "scoring_func", "sigmoid");
  require_text(file, "topk_method", "noaux_tc");
  MixtureConfig mixture;
  mixture.experts = file.integer("n_routed_experts", defaults.experts);
  if (config.indexer) {  // only these types take the third spelling
    mixture.experts = file.integer("num_experts", mixture.experts);
  }
  mixture.experts = file.integer("num_local_experts", mixture.experts);
  mixture.width = read_width(file, "moe_intermediate_size", defaults.expert_width);
  mixture.shared_width = mixture.width * file.integer("n_shared_experts", 1, 0, kMostSharedExperts);
  mixture.selection_bias = true;
  mixture.rule = {
      .top_k = file.integer("num_experts_per_tok", defaults.top_k),
      .sigmoid = true,
      .normalize = file.flag("norm_topk_prob", true),
      .scale = static_cast<float>(file.positive("routed_scaling_factor", defaults.gate_scale)),
      .groups = file.integer("n_group", defaults.groups),
      .kept_groups = file.integer("topk_group", defaults.kept_groups)};
  mixture.layers = mixture_layers(file, config);
  check_router(file, mixture);
  return mixture;
}

}  // namespace

bool is_glm_family(const std::string& model_type) {
  return std::ranges::count(kDefaults, model_type, &Defaults::model_type) > 0;
}

void read_glm_config(const Settings& file, ModelConfig& config) {
  const Defaults& defaults =
      *std::ranges::find(kDefaults, config.model_type, &Defaults::model_type);
  read_attention(file, defaults, config);
  if (defaults.indexer_heads > 0) {
    config.indexer = read_indexer(file, defaults, config);
  }
  config.mixture = read_mixture(file, defaults, config);
}

}  // namespace nybble
