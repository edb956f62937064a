#include "models/config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "format/scratch.h"

namespace nybble::scratch {
namespace {

ModelConfig parse(const std::string& type, const std::string& settings = "") {
  const Folder folder;
  put(folder / "config.json",
      str(R"({"model_type": ")", type, '"', settings.empty() ? "" : ", ", settings, "}"));
  return read_model_config(folder);
}

std::string pattern(const std::vector<bool>& flags) {
  std::string letters;
  for (const bool flag : flags) {
    letters += flag ? 'X' : '.';
  }
  return letters;
}

std::string owners(const std::string& settings) {
  return pattern(parse("glm_moe_dsa", R"("num_hidden_layers": 7, )" + settings).indexer->owners);
}

TEST(Config, FillsInTheDefaultsOfEachType) {
  const ModelConfig glm = parse("glm_moe_dsa", R"("head_dim": 192)");
  EXPECT_EQ(glm.rope.frequencies.size(), 32);
  EXPECT_TRUE(glm.rope.interleaved && glm.indexer->interleaved);
  EXPECT_EQ(glm.softmax_scale, 1.0F / 16);
  EXPECT_EQ(glm.latent->norm_epsilon, 1e-5F);
  EXPECT_EQ(pattern(glm.mixture.layers).substr(0, 5), "...XX");
  EXPECT_TRUE(parse("qwen2").grouped->qkv_bias);
  EXPECT_FALSE(parse("qwen2").grouped->output_bias);
  EXPECT_EQ(parse("qwen3", R"("hidden_size": 1024)").grouped->head_dim, 128);
  EXPECT_EQ(parse("llama", R"("num_attention_heads": 8)").grouped->key_heads, 8);
  EXPECT_FALSE(parse("qwen3_moe").mixture.rule.normalize);
}

TEST(Config, FillsInTheDefaultsOfGlmsRelatives) {
  const ModelConfig flash = parse("glm4_moe_lite");
  EXPECT_FALSE(flash.indexer);
  EXPECT_EQ(flash.mixture.rule.scale, 1.8F);
  EXPECT_EQ(pattern(flash.mixture.layers).substr(0, 3), ".XX");
  EXPECT_EQ(parse("deepseek_v3").mixture.rule.kept_groups, 4);
  const ModelConfig v32 = parse("deepseek_v32");
  EXPECT_EQ(v32.indexer->heads, 64);
  EXPECT_TRUE(v32.rope.interleaved && !v32.indexer->interleaved);
  EXPECT_EQ(pattern(v32.indexer->owners), std::string(61, 'X'));
}

TEST(Config, IndexerOwnersComeFromTheListThenThePatternThenTheFormula) {
  const std::string formula = R"("index_topk_freq": 4, "index_skip_topk_offset": 3)";
  const std::string letters = formula + R"(, "index_topk_pattern": "FSFSFSS")";
  const std::string list = letters + R"(, "indexer_types":
      ["full", "shared", "shared", "shared", "shared", "shared", "full", "full"])";
  EXPECT_EQ(owners(R"("index_topk_pattern": null)"), "XXXXXXX");
  EXPECT_EQ(owners(formula), "XXX...X");
  EXPECT_EQ(owners(letters), "X.X.X..");
  EXPECT_EQ(owners(list), "X.....X");
}

TEST(Config, ReadsEverySpellingOfTheExperts) {
  EXPECT_EQ(parse("glm_moe_dsa", R"("n_routed_experts": 256, "num_experts": 9)").mixture.experts,
            9);
  EXPECT_EQ(parse("qwen3_moe", R"("num_local_experts": 9)").mixture.experts, 9);
  const ModelConfig sparse = parse(
      "qwen3_moe", R"("num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3])");
  EXPECT_EQ(pattern(sparse.mixture.layers), ".X...X");
}

TEST(Config, YarnMatchesDeepSeeksPublishedRamp) {
  const std::string yarn = R"("factor": 40, "original_max_position_embeddings": 4096,
                              "mscale": 1, "mscale_all_dim": 1)";
  const ModelConfig config =
      parse("glm_moe_dsa", R"("rope_scaling": {"type": "yarn", )" + yarn + "}");
  for (int pair = 0; pair < 32; ++pair) {
    const double ramp = std::clamp((pair - 10) / 13.0, 0.0, 1.0);
    const double expected = std::pow(1e4, -pair / 32.0) * (1 - ramp + ramp / 40);
    EXPECT_NEAR(config.rope.frequencies[pair] / expected, 1, 1e-6);
  }
  EXPECT_EQ(config.rope.magnitude, 1);
  EXPECT_NEAR(config.softmax_scale * 16, 1.8739, 1e-4);
  EXPECT_EQ(parse("glm_moe_dsa", R"("rope_parameters": {"rope_type": "yarn", )" + yarn + "}")
                .rope.frequencies,
            config.rope.frequencies);
}

TEST(Config, YarnExtendsTheContextOnce) {
  const std::string yarn =
      R"("rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768})";
  EXPECT_EQ(parse("qwen3").max_positions, 32768);
  EXPECT_EQ(parse("qwen3", yarn).max_positions, 131072);
  EXPECT_EQ(parse("qwen3", yarn + R"(, "max_position_embeddings": 131072)").max_positions, 131072);
}

TEST(Config, NamesWhatItRefuses) {
  const std::vector<std::array<std::string, 3>> faults = {
      {"gpt2", "", "model_type is \"gpt2\""},
      {"llama", ",", "not valid JSON"},
      {"llama", R"("hidden_size": 100)", "hidden_size is 100: widths must be multiples of 16"},
      {"llama", R"("hidden_size": "64")", "hidden_size is \"64\": expected a number"},
      {"llama", R"("hidden_size": 16)", "head_dim is absent"},
      {"llama", R"("num_attention_heads": 0)", "num_attention_heads is 0"},
      {"llama", R"("vocab_size": 1e30)", "too large"},
      {"llama", R"("vocab_size": 16777217)", "the limit is 16777216"},
      {"llama", R"("head_dim": 1048592)", "the limit is 1048576"},
      {"llama", R"("num_attention_heads": 4097)", "the limit is 4096"},
      {"llama", R"("num_hidden_layers": 10001)", "may have 10000 layers"},
      {"llama", R"("max_position_embeddings": 2147483648)", "the limit is 2147483647"},
      {"llama", R"("rms_norm_eps": 1e300)", "rms_norm_eps is 1e+300: that is too large"},
      {"qwen3_moe", R"("num_experts": 2000000000)", "passes the limit of 262144 in all"},
      {"glm_moe_dsa", R"("num_hidden_layers": 1025)", "passes the limit of 262144 in all"},
      {"glm_moe_dsa", R"("n_shared_experts": 257)", "the limit is 256"},
      {"glm_moe_dsa", R"("index_topk": 1048577)", "the limit is 1048576"},
      {"llama", R"("rope_theta": 1e-300)", "values that are not finite"},
      {"granitemoe", R"("logits_scaling": 1e-60)", "too small to divide by"},
      {"llama", R"("num_key_value_heads": 5)", "num_key_value_heads is 5"},
      {"llama", R"("hidden_act": "gelu")", "hidden_act"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("rope_scaling": {"type": "dynamic"})", "rope_scaling.type is \"dynamic\""},
      {"llama", R"("rope_scaling": {"type": "llama3"})", "rope_scaling.factor is absent"},
      {"qwen2", R"("use_sliding_window": true)", "use_sliding_window"},
      {"qwen3", R"("layer_types": ["sliding_attention"])", "sliding_attention is not supported"},
      {"granitemoe", R"("attention_bias": true)", "attention_bias"},
      {"granitemoe", R"("logits_scaling": 0)", "logits_scaling is 0"},
      {"deepseek_v32", R"("q_lora_rank": null)", "the indexer needs a query latent"},
      {"deepseek_v32", R"("indexer_rope_interleave": true)", "never rotates adjacent pairs"},
      {"deepseek_v32", R"("index_topk_freq": 4)", "only in glm_moe_dsa may layers share"},
      {"glm_moe_dsa", R"("n_routed_experts": 7)", "only 7 experts to choose from"},
      {"glm_moe_dsa", R"("n_group": 3)", "n_group is 3"},
      {"glm_moe_dsa", R"("scoring_func": "softmax")", "scoring_func"},
      {"glm_moe_dsa", R"("indexer_rope_interleave": false)", "indexer_rope_interleave"},
      {"glm_moe_dsa", R"("index_topk_pattern": "FS")", "describes 2 of 78 layers"},
      {"glm_moe_dsa", R"("num_hidden_layers": 1, "index_topk_pattern": "S")", "layer 0 needs"}};
  for (const auto& fault : faults) {
    EXPECT_ERROR(parse(fault[0], fault[1]), fault[2]);
  }
  EXPECT_ERROR(read_model_config(Folder()), "has no config.json");
}

}  // namespace
}  // namespace nybble::scratch
