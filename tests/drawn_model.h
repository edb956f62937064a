#pragma once

// Configs of sizes that nothing was tuned for, and the layouts that fit them.

#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

#include "models/sharding.h"
#include "seeds.h"

namespace nybble {

/// Writes `folder`/config.json, with MLPs of up to `widest` blocks, and returns its text.
inline std::string draw_config(Random& random, const std::filesystem::path& folder, int widest) {
  std::string config = R"({"num_hidden_layers": 2, "initializer_range": 0.15)";
  const auto set = [&](const char* key, const auto& value) {
    config += str(", \"", key, "\": ", value);
  };
  const auto width = [&](const char* key, int blocks) { set(key, 16 * random.between(1, blocks)); };
  const auto flag = [&](const char* key) { set(key, pick(random, {"true", "false"})); };

  const int key_heads = random.between(1, 4);
  const int heads = key_heads * random.between(1, 3);
  const int experts = random.between(3, 11);
  const std::string type =
      pick(random, {"glm_moe_dsa", "glm_moe_dsa", "qwen3_moe", "granitemoe", "llama"});
  set("model_type", '"' + type + '"');
  set("vocab_size", 101 + random.between(0, 1) * random.between(0, 64 * widest * heads));
  set("num_attention_heads", heads);
  set("num_experts_per_tok", random.between(2, 3));  // a lone gate's gradient is only rounding
  width("intermediate_size", widest);
  flag("tie_word_embeddings");
  if (type == "glm_moe_dsa") {
    set("n_routed_experts", experts);
    set("n_shared_experts", random.between(0, 3));
    set("first_k_dense_replace", random.between(0, 1));
    set("index_n_heads", 16);
    set("index_head_dim", 32);
    set("index_topk", 64);
    set("qk_rope_head_dim", 16);
    for (const char* key :
         {"hidden_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"}) {
      width(key, 3);
    }
    width("moe_intermediate_size", widest);
  } else if (type == "granitemoe") {
    set("num_local_experts", experts);
    set("num_key_value_heads", key_heads);
    set("hidden_size", 16 * heads);
  } else {
    set("num_key_value_heads", key_heads);
    width("hidden_size", 3);
    width("head_dim", 2);
    flag("attention_bias");
    if (type == "llama") {
      flag("mlp_bias");
    } else {
      set("num_experts", experts);
      width("moe_intermediate_size", widest);
    }
  }
  config += "}";
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "config.json") << config;
  return config;
}

/// All that `fit_layout` accepts on `ranks` ranks.
inline std::vector<Layout> working_layouts(const ModelConfig& config, int ranks) {
  std::vector<Layout> layouts;
  for (int tp = 1; tp <= ranks; ++tp) {
    for (int ep = 1; ep <= ranks; ++ep) {
      for (int etp = 1; ep * etp <= ranks; ++etp) {
        if (ranks % std::lcm(tp, ep * etp) != 0) {
          continue;
        }
        try {
          layouts.push_back(fit_layout(config, {tp, ep, etp}, ranks));
        } catch (const Error&) {
          continue;
        }
      }
    }
  }
  return layouts;
}

}  // namespace nybble
