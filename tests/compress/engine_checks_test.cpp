#include "compress/engine_checks.h"

#include <nlohmann/json.hpp>

#include "compress/inspect.h"
#include "compress/quantize.h"
#include "format/small_checkpoint.h"

namespace nybble::scratch {
namespace {

using testing::IsSubstring;

constexpr const char* kExpert = "model.layers.1.mlp.experts.2.up_proj";

class EngineChecks : public testing::Test {
 protected:
  /// A sound checkpoint with a 16-bit prediction layer, layer 12.
  void make(QuantizeOptions options = {}) {
    const Folder source;
    put(source / "config.json", kSmallGlm);
    write_random_checkpoint(source, 0, true);
    options.threads = 1;
    options.shards.durability = Durability::cached;
    fs::remove_all(model);
    quantize_checkpoint(source, model, options);
    fs::remove(model / "hf_quant_config.json");
  }

  template <typename Change>
  void edit_config(const Change& change) {
    Json config = read_json(model / "config.json");
    change(config);
    put(model / "config.json", config.dump());
  }

  /// Swaps one ignore pattern, which must be there unless it is empty, for others.
  void replace_pattern(const std::string& old, const std::vector<std::string>& added) {
    edit_config([&](Json& config) {
      std::vector<std::string> patterns = config["quantization_config"]["ignore"];
      ASSERT_EQ(std::erase(patterns, old), old.empty() ? 0 : 1);
      patterns.insert(patterns.end(), added.begin(), added.end());
      config["quantization_config"]["ignore"] = patterns;
    });
  }

  /// "kind in engines", a line each.
  std::string found() {
    std::string kinds;
    messages.clear();
    const Json report = Json::parse(inspect_checkpoint(model));
    for (const Json& finding : report["engine_problems"]) {
      kinds += str(finding["kind"].get<std::string>(), " in ",
                   finding["engines"].get<std::string>(), "\n");
      messages += finding["message"].get<std::string>();
    }
    return kinds;
  }

  const Folder root;
  const fs::path model = root / "model";
  std::string messages;
};

TEST_F(EngineChecks, PassWhatQuantizeWrites) {
  for (const Packing format : {Packing::modelopt, Packing::compressed_tensors}) {
    make({.format = format});
    EXPECT_EQ(found(), "") << messages;
    make({.recipe = Recipe::all, .format = format});
    EXPECT_EQ(found(), "") << messages;
    make({.recipe = Recipe::routed_shared,
          .also = {"lm_head", "wq_b", "layers.1.self_attn.q_?_proj", "layers.0.mlp.down_proj"},
          .format = format});
    EXPECT_EQ(found(), "") << messages;
  }
}

TEST_F(EngineChecks, KnowWhatEachEngineCannotQuantize) {
  make({.also = {"kv_b_proj"}});
  EXPECT_EQ(found(), "never_quantized in SGLang\n");
  make({.also = {"wk"}});
  EXPECT_EQ(found(), "never_quantized in SGLang and vLLM\nnever_quantized in vLLM\n");
}

TEST_F(EngineChecks, NameFaultyScalesAndBiases) {
  make();
  edit_tensors(model, [](Blobs& blobs) {
    blobs[str(kExpert, ".weight_scale_2")] = f32({}, {0.5F});
    blobs.erase(str(kExpert, ".input_scale"));
    blobs["model.layers.12.mlp.gate.e_score_correction_bias"] = {"BF16", {3}};
  });
  EXPECT_EQ(found(),
            "global_scales_differ in SGLang and vLLM\n"
            "input_scale in SGLang and vLLM\n"
            "router_bias in SGLang and vLLM\n");
  EXPECT_PRED_FORMAT2(IsSubstring, str(kExpert, ".input_scale is missing"), messages);
  EXPECT_PRED_FORMAT2(IsSubstring, str(kExpert, ".weight_scale_2 is 0.5"), messages);
}

TEST_F(EngineChecks, KnowModelOptsIgnoreTraps) {
  const std::string attention = "model.layers.2.self_attn";
  make({.also = {"layers.0.mlp", "layers.1.self_attn.q_b_proj"}});
  const std::string sound = contents(model / "config.json");
  const auto with = [&](const std::string& old, const std::vector<std::string>& added) {
    put(model / "config.json", sound);
    replace_pattern(old, added);
    return found();
  };
  EXPECT_EQ(with("", {"mlp.gate"}), "ignore_list_covers in vLLM\n");
  EXPECT_EQ(with("", {attention + ".q_b_proj"}), "ignore_list_covers in SGLang\n");
  EXPECT_PRED_FORMAT2(IsSubstring, "model.layers.1.self_attn.q_b_proj is NVFP4", messages);
  EXPECT_EQ(with("model.layers.12.*", {"model.layers.1*"}),
            "ignore_list_covers in SGLang and vLLM\n");
  EXPECT_EQ(with("model.layers.12.*", {}), "ignore_list_misses in vLLM\n");
  EXPECT_EQ(with(attention + "*", {attention + ".q_*", attention + ".kv_*", attention + ".o_proj",
                                   attention + ".indexer*"}),
            "ignore_list_misses in SGLang\n");
  EXPECT_PRED_FORMAT2(IsSubstring, "fused_qkv_a_proj_with_mqa", messages);
  EXPECT_EQ(with("", {"model.layers.2.mlp.experts.0.up_proj"}), "ignore_list_covers in vLLM\n");

  put(model / "config.json", sound);
  put(model / "hf_quant_config.json", R"({"quantization": {"exclude_modules": ["lm_head"]}})");
  EXPECT_EQ(found(), "config in SGLang and vLLM\n");
}

TEST_F(EngineChecks, KnowCompressedTensorsIgnoreTraps) {
  make({.format = Packing::compressed_tensors});
  replace_pattern(R"(re:model\.decoder\..*)", {});
  EXPECT_EQ(found(), "ignore_list_misses in SGLang\n");
  make({.format = Packing::compressed_tensors});
  replace_pattern("", {"model.layers.2.mlp.experts.0"});  // as llm-compressor lists parents
  EXPECT_EQ(found(), "");
  replace_pattern("", {"experts.0.up_proj"});
  EXPECT_EQ(found(), "ignore_list_covers in SGLang\n");
  make({.format = Packing::compressed_tensors});
  replace_pattern("", {"re:.*gate"});
  EXPECT_EQ(found(), "ignore_list_covers in SGLang and vLLM\n");
  make({.format = Packing::compressed_tensors});
  replace_pattern(R"(re:model\.layers\.0\..*)", {"model.layers.0.*", "re:.*indexer"});
  EXPECT_EQ(found(), "ignore_list_misses in SGLang and vLLM\n");
}

TEST_F(EngineChecks, LookAtThePredictionLayer) {
  make();
  edit_tensors(model, [](Blobs& blobs) {
    for (const char* leaf : {".weight", ".weight_scale", ".weight_scale_2", ".input_scale"}) {
      blobs[str("model.layers.12.mlp.experts.2.up_proj", leaf)] = blobs.at(str(kExpert, leaf));
    }
  });
  EXPECT_EQ(found(),
            "quantized_prediction_layer in SGLang\n"
            "ignore_list_covers in vLLM\n"
            "mixed_module in SGLang and vLLM\n");
  edit_tensors(model, [](Blobs& blobs) {
    std::erase_if(blobs,
                  [](const auto& entry) { return entry.first.starts_with("model.layers.12."); });
  });
  EXPECT_EQ(found(), "missing_prediction_layer in SGLang and vLLM\n");
}

TEST_F(EngineChecks, CompareEveryCountOfExperts) {
  make();
  edit_config([](Json& config) { config["num_local_experts"] = 4; });
  EXPECT_EQ(found(), "expert_count in SGLang and vLLM\n");
  edit_config([](Json& config) { config.erase("num_local_experts"); });
  edit_tensors(model,
               [](Blobs& blobs) { blobs["model.layers.12.mlp.gate.weight"] = f32({4, 32}); });
  EXPECT_EQ(found(), "expert_count in SGLang and vLLM\n");
  EXPECT_PRED_FORMAT2(IsSubstring, "model.layers.12.mlp.gate.weight is F32 [4, 32]", messages);
}

TEST_F(EngineChecks, NeedNoKnownModelType) {
  make();
  edit_config([](Json& config) { config["model_type"] = "unheard_of"; });
  edit_tensors(model, [](Blobs& blobs) {
    blobs["model.layers.1.self_attn.o_proj.weight"] = {"F8_E4M3", {32, 32}};
    blobs[str(kExpert, ".weight_scale")].bytes[0] = '\xFF';
  });
  EXPECT_EQ(found(), "undeclared_encoding in SGLang and vLLM\n");
  const std::string problems = Json::parse(inspect_checkpoint(model))["problems"].dump();
  EXPECT_PRED_FORMAT2(IsSubstring, "unheard_of", problems);
  EXPECT_PRED_FORMAT2(IsSubstring, "NaN scale", problems);
}

}  // namespace
}  // namespace nybble::scratch
