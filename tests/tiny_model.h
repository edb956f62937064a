#pragma once

// Small random models, and a fixture that runs a test on each of them on each device.

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "compress/quantize.h"
#include "core/random.h"
#include "models/model.h"
#include "models/random_checkpoint.h"

namespace nybble::tiny {

constexpr int kVocabulary = 101;

/// The second layer shares the first's indexer, and sequences soon pass index_topk.
constexpr const char* kGlm = R"("model_type": "glm_moe_dsa", "num_hidden_layers": 3,
  "first_k_dense_replace": 1, "n_routed_experts": 5, "num_experts_per_tok": 2,
  "moe_intermediate_size": 32, "q_lora_rank": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 16,
  "qk_rope_head_dim": 16, "v_head_dim": 32, "index_n_heads": 4, "index_head_dim": 32,
  "index_topk": 8, "index_topk_pattern": "FSF")";

constexpr const char* kQwen = R"("model_type": "qwen3_moe", "num_hidden_layers": 2,
  "num_key_value_heads": 2, "head_dim": 16, "num_experts": 6, "num_experts_per_tok": 2,
  "moe_intermediate_size": 32, "mlp_only_layers": [0], "attention_bias": true,
  "tie_word_embeddings": true)";

/// A fresh folder for the running test, removed afterwards.
class Folder {
 public:
  Folder() : path_(std::filesystem::temp_directory_path() / str("nybble-tiny-", getpid())) {
    std::filesystem::remove_all(path_);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

inline void write_model(const std::filesystem::path& folder, const char* settings,
                        bool prediction_layer = false) {
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "config.json")
      << "{" << settings << R"(, "hidden_size": 48, "intermediate_size": 80,
      "num_attention_heads": 4, "initializer_range": 0.15, "max_position_embeddings": 400,
      "vocab_size": )"
      << kVocabulary << (prediction_layer ? R"(, "num_nextn_predict_layers": 1})" : "}");
  write_random_checkpoint(folder, 1, prediction_layer);
}

inline std::vector<Token> random_tokens(Random& random, int count) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) {
    token = random.between(0, kVocabulary - 1);
  }
  return tokens;
}

/// An adapter that changes the output, on the head and the router too.
inline Adapter random_adapter(const Model& model, uint64_t seed,
                              const AdapterOptions& options = {
                                  .rank = 4,
                                  .alpha = 8,
                                  .targets = {"all-linear", "lm_head", "gate"}}) {
  Adapter adapter = Adapter::create(model.adapter_base(), options);
  Random random(seed);
  for (const Parameter& parameter : adapter.parameters().all()) {
    for (const std::string& name : parameter.names) {
      std::vector<float> values(parameter.part(parameter.value, 0).size());
      for (float& value : values) {
        value = 0.1F * random.normal();
      }
      adapter.parameters().write(model.backend(), name, values);
    }
  }
  return adapter;
}

struct Case {
  std::string name;
  const char* settings = nullptr;
  DeviceOptions device;
};

inline std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const auto& [family, settings] : {std::pair("glm", kGlm), std::pair("qwen", kQwen)}) {
    cases.push_back({str(family, "_cpu_f32"), settings, {"cpu", DType::f32}});
    cases.push_back({str(family, "_cpu_bf16"), settings, {"cpu", DType::bf16}});
    cases.push_back({str(family, "_cuda_bf16"), settings, {"cuda", DType::bf16}});
  }
  return cases;
}

inline std::string case_name(const testing::TestParamInfo<Case>& info) {
  return info.param.name;
}

inline std::ostream& operator<<(std::ostream& out, const Case& test_case) {
  return out << test_case.name;
}

/// Has a model whose experts and o_proj are in NVFP4.
class ModelTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (const auto obstacle = gpu_obstacle(); obstacle && GetParam().device.device == "cuda") {
      GTEST_SKIP() << *obstacle;
    }
    write_model(folder_ / "dense", GetParam().settings);
    quantize_checkpoint(folder_ / "dense", folder_ / "model", {.also = {"o_proj"}});
    model_ = std::make_unique<Model>(folder_ / "model", ModelOptions{GetParam().device});
  }

  Model& model() { return *model_; }
  const Folder& folder() const { return folder_; }

 private:
  Folder folder_;
  std::unique_ptr<Model> model_;
};

}  // namespace nybble::tiny
