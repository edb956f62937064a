#pragma once

// Small models on ranks that are threads, and what one rank makes of the same work.

#include <algorithm>
#include <map>

#include "thread_ranks.h"
#include "tiny_model.h"
#include "train/gradients.h"
#include "train/sft.h"

namespace nybble::sharded {

/// Nine experts divide among no ranks evenly, and nor do the dense MLP's five blocks.
constexpr const char* kGlm = R"("model_type": "glm_moe_dsa", "num_hidden_layers": 3,
  "first_k_dense_replace": 1, "n_routed_experts": 9, "num_experts_per_tok": 2,
  "n_shared_experts": 2, "moe_intermediate_size": 32, "q_lora_rank": 32, "kv_lora_rank": 48,
  "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32, "index_n_heads": 4,
  "index_head_dim": 32, "index_topk": 8, "index_topk_pattern": "FSF")";

/// Its queries have no low rank, and its shared expert is too narrow for four ranks.
constexpr const char* kDeepSeek = R"("model_type": "deepseek_v3", "num_hidden_layers": 2,
  "first_k_dense_replace": 0, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2,
  "topk_group": 1, "moe_intermediate_size": 48, "q_lora_rank": null, "kv_lora_rank": 48,
  "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32, "num_key_value_heads": 4)";

constexpr const char* kLlama = R"("model_type": "llama", "num_hidden_layers": 2,
  "num_key_value_heads": 4, "head_dim": 16, "attention_bias": true, "mlp_bias": true)";

struct Ranks {
  int count = 1;
  Layout layout;
};

constexpr Ranks kOne;
constexpr Ranks kPublished{8, {4, 4, 2}};

inline void on_ranks(Ranks ranks, const std::filesystem::path& folder, const ModelOptions& options,
                     const std::function<void(Model&)>& work) {
  const auto run = [&](const Communicator& world) {
    ModelOptions own = options;
    own.ranks = world;
    own.layout = ranks.layout;
    Model model(folder, own);
    work(model);
  };
  run_ranks(ranks.count, run, options.device);
}

inline bool leads(const Model& model) {
  return model.shard().ranks.rank() == 0;
}

/// Fewer tokens than ranks, and more than index_topk; fewer examples than some layouts' replicas.
inline std::vector<Example> some_examples(uint64_t seed = 11) {
  Random random(seed);
  std::vector<Example> examples;
  for (const int length : {2, 9, 1, 40, 30}) {
    examples.push_back(Example::from(tiny::random_tokens(random, length), 1 + length / 4));
  }
  return examples;
}

inline AdapterOptions everywhere(const Model& model, bool shared_outer = false) {
  AdapterOptions options{.rank = 4, .alpha = 8, .targets = {"all-linear", "lm_head"}};
  options.shared_outer = shared_outer;
  if (model.config().mixture.experts > 0) {
    options.targets.emplace_back(model.config().mixture.granite_layout ? "router" : "gate");
  }
  return options;
}

/// Both factors are random, and the same in every layout.
inline Adapter random_adapter(const Model& model, uint64_t seed, bool shared_outer = false) {
  Adapter adapter = Adapter::uninitialized(model.adapter_base(), everywhere(model, shared_outer));
  for (const Parameter& parameter : adapter.parameters().all()) {
    for (const std::string& name : parameter.whole_names) {
      Random random(named_seed(seed, name));
      std::vector<float> values(parameter.whole_shape().size());
      std::ranges::generate(values, [&] { return 0.1F * random.normal(); });
      adapter.parameters().write(model.backend(), name, values);
    }
  }
  return adapter;
}

using Named = std::map<std::string, std::vector<float>>;

template <typename Lists>
std::vector<float> joined(const Lists& lists) {
  std::vector<float> all;
  for (const std::vector<float>& list : lists) {
    all.insert(all.end(), list.begin(), list.end());
  }
  return all;
}

/// Each tensor on its own, so that a small one cannot hide among the large.
inline void expect_close(const Named& actual, const Named& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, values] : expected) {
    if (actual.at(name) != values) {
      EXPECT_LT(relative_error(actual.at(name), values), tolerance) << name;
    }
  }
}

}  // namespace nybble::sharded
