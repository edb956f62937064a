#include "compress/quantize.h"

#include <fnmatch.h>
#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "compress/inspect.h"
#include "format/codecs.h"
#include "format/json.h"
#include "format/small_checkpoint.h"
#include "seeds.h"

namespace nybble::scratch {
namespace {

class Quantize : public testing::Test {
 protected:
  Json run(const QuantizeOptions& options = {}) {
    return Json::parse(quantize_checkpoint(source, out, options));
  }

  void put_glm_with_prediction_layer() {
    put_model(source, kSmallGlm);
    edit_tensors(source, [](Blobs& blobs) {
      for (const char* name : {"mlp.experts.0.up_proj.weight", "self_attn.q_b_proj.weight"}) {
        blobs[str("model.layers.12.", name)] = blobs.at(str("model.layers.11.", name));
      }
      blobs["model.layers.1.mlp.gate.e_score_correction_bias"] = f32({3}, {6.817F, 7.001F, 7.063F});
    });
  }

  const Folder root;
  const fs::path source = root / "source";
  const fs::path out = root / "out";
};

TEST_F(Quantize, RoundsOnlyTheRoutedExpertsOfAMixture) {
  put_glm_with_prediction_layer();
  const Blobs before = tensors_in(source);
  const Json report = run({.shards = {.shard_bytes = 30'000}});
  const Blobs after = tensors_in(out);
  for (const auto& [name, blob] : before) {
    if (name.find(".experts.") != std::string::npos && !name.starts_with("model.layers.12.")) {
      EXPECT_EQ(after.at(name).dtype, "U8");
    } else {
      EXPECT_TRUE(after.at(name) == blob) << name;
    }
  }
  EXPECT_EQ(report["matrices"], 11 * 3 * 3);
  EXPECT_GT(report["files"], 2);
  EXPECT_TRUE(tensors_in(source) == before);

  const Json inspected = Json::parse(inspect_checkpoint(out));
  EXPECT_EQ(inspected["problem_count"], 0);
  EXPECT_EQ(inspected["checkpoint_bytes"], report["output_bytes"]);
  int64_t bytes = 0;
  for (const char* list : {"parts", "unused"}) {
    for (const Json& part : inspected[list]) {
      bytes += part["bytes"].get<int64_t>();
    }
  }
  EXPECT_EQ(inspected["checkpoint_bytes"], bytes);
}

TEST_F(Quantize, HasTheKnownErrorOnGaussianWeightsWithAnyThreads) {
  put_model(source, kSmallLlama);
  const Json report = run({.threads = 1});
  EXPECT_EQ(report["matrices"], 14);
  EXPECT_NEAR(report["relative_error"].get<double>(), 0.0812, 0.001);
  const Json plain =
      Json::parse(quantize_checkpoint(source, root / "plain", {.scales = Scales::modelopt}));
  EXPECT_NEAR(plain["relative_error"].get<double>(), 0.095, 0.001);
  EXPECT_EQ(Json::parse(quantize_checkpoint(source, root / "again", {.threads = 3})), report);
  EXPECT_TRUE(tensors_in(root / "again") == tensors_in(out));
}

TEST_F(Quantize, FusedLayersGoTogetherAndShareAScale) {
  put_model(source, kSmallGlm);
  run({.also = {"layers.1.self_attn.q_a_proj"}});
  const Blobs after = tensors_in(out);
  const auto scale = [&](const char* module) {
    return after.at(str("model.layers.1.", module, ".weight_scale_2")).bytes;
  };
  EXPECT_EQ(scale("self_attn.q_a_proj"), scale("self_attn.kv_a_proj_with_mqa"));
  EXPECT_EQ(scale("mlp.experts.2.gate_proj"), scale("mlp.experts.2.up_proj"));
  EXPECT_NE(scale("mlp.experts.2.gate_proj"), scale("mlp.experts.1.up_proj"));
  EXPECT_EQ(after.at("model.layers.11.self_attn.q_a_proj.weight").dtype, "BF16");
}

TEST_F(Quantize, EachRecipeAddsARole) {
  put_model(source, kSmallGlm);
  std::vector<std::string> expected;
  for (const auto& [name, role] : {std::pair("routed", "routed_expert"),
                                   {"routed-shared", "shared_expert"},
                                   {"mlp", "dense_mlp"},
                                   {"all", "attention"}}) {
    fs::remove_all(out);
    expected.insert(expected.begin(), role);
    const Json report = run({.recipe = recipe_named(name)});
    std::vector<std::string> roles;
    for (const Json& part : report["parts"]) {
      roles.push_back(part["role"]);
    }
    EXPECT_EQ(roles, expected);
  }
  fs::remove_all(out);
  // Engines hold all of a layer's experts in one module.
  EXPECT_EQ(run({.recipe = Recipe::none, .also = {"layers.3.mlp.experts.1.down_proj"}})["matrices"],
            9);

  put_model(root / "dense", kSmallLlama);
  EXPECT_ERROR(quantize_checkpoint(root / "dense", root / "no", {.recipe = Recipe::routed}),
               "this model has none");
  EXPECT_ERROR(recipe_named("experts"), "choose auto");
}

TEST_F(Quantize, EstimatedInputScalesCoverWhatANormCanGive) {
  put_model(source, kSmallLlama);
  edit_tensors(source, [](Blobs& blobs) {
    blobs["model.layers.1.input_layernorm.weight"] = f32({128}, {0.1F, -500});
    blobs["model.layers.0.mlp.gate_proj.weight"] = f32({768, 128}, {3, -4});
    blobs["model.layers.0.mlp.up_proj.weight"] = f32({768, 128}, {0, 7});
  });
  EXPECT_EQ(run()["input_scales"]["estimated"], 14);
  const Checkpoint result(out);
  EXPECT_EQ(result.input_scale("model.layers.1.self_attn.k_proj"), 4);  // 11.3 * 500 / 2688 is 2.1
  EXPECT_EQ(result.input_scale("model.layers.1.mlp.up_proj"),
            1.0F / 128);                                             // 11.3 / 2688 is 1 / 238
  EXPECT_EQ(result.input_scale("model.layers.0.mlp.down_proj"), 2);  // 128 * 5 * 7 / 2688 is 1.7
  EXPECT_EQ(result.input_scale("model.layers.1.self_attn.o_proj"), 1);
}

TEST_F(Quantize, CompletesAHalfQuantizedPairUnderItsScale) {
  put_model(source, kSmallGlm);
  run({.format = Packing::compressed_tensors});
  const std::string pair = "model.layers.1.mlp.experts.0.";
  const Blobs whole = tensors_in(out);
  edit_tensors(out, [&](Blobs& blobs) {
    std::erase_if(blobs,
                  [&](const auto& entry) { return entry.first.starts_with(pair + "up_proj"); });
    blobs[pair + "up_proj.weight"] = f32({16, 32}, {0.001F});
  });
  EXPECT_EQ(Json::parse(quantize_checkpoint(out, root / "more"))["matrices"], 1);
  const Checkpoint more(root / "more");
  EXPECT_FLOAT_EQ(more.matrix(pair + "up_proj", {16, 32}).global_scale,
                  more.matrix(pair + "gate_proj", {16, 32}).global_scale);
  for (const auto& [name, blob] : tensors_in(root / "more")) {
    EXPECT_TRUE(name.starts_with(pair + "up_proj") || whole.at(name) == blob) << name;
  }
}

TEST_F(Quantize, ZerosAndOutliersGiveValidScales) {
  put_model(source, kSmallLlama);
  edit_tensors(source, [](Blobs& blobs) {
    std::vector<float> values(48, 1e-30F);
    values[0] = 3e38F;
    blobs["model.layers.0.self_attn.o_proj.weight"] = f32({128, 128}, values);
    blobs["model.layers.1.self_attn.o_proj.weight"] = f32({128, 128});
  });
  EXPECT_TRUE(run()["relative_error"].is_number());
  const Checkpoint result(out);
  EXPECT_FLOAT_EQ(decode_matrix(result.matrix("model.layers.0.self_attn.o_proj", {128, 128}))[0],
                  3e38F);
  EXPECT_EQ(decode_matrix(result.matrix("model.layers.1.self_attn.o_proj", {128, 128})),
            std::vector<float>(size_t{128} * 128));
}

/// Weights of any size that a float holds. Some blocks are zero, and some hold an outlier.
std::vector<float> wild_weights(Random& random, int64_t count) {
  const int exponent = chance(random, 2) ? random.between(-140, 100) : random.between(-12, 4);
  const int spread = pick(random, {0, 8, 30});
  std::vector<float> values(count);
  for (int64_t first = 0; first < count; first += kNvfp4Block) {
    const int own = exponent - random.between(0, spread);
    const bool empty = chance(random, 6);
    for (int64_t i = first; i < first + kNvfp4Block && !empty; ++i) {
      values[i] = std::ldexp(random.normal(), own + (chance(random, 100) ? 12 : 0));
    }
  }
  return values;
}

TEST_F(Quantize, AnyWeightsComeBackWithinTheFormatsError) {
  constexpr Shape kShape{16, 16};
  put_model(source, R"({"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 2,
    "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1})");
  for_seeds(40, [&](Random& random) {
    std::map<std::string, std::vector<float>> weights;
    edit_tensors(source, [&](Blobs& blobs) {
      for (const char* name : {"self_attn.o_proj", "mlp.down_proj"}) {
        const std::string module = str("model.layers.0.", name);
        weights[module] = wild_weights(random, kShape.size());
        blobs[module + ".weight"] = f32({kShape.rows, kShape.cols}, weights[module]);
      }
    });
    fs::remove_all(out);
    run({.scales = pick(random, {Scales::search, Scales::modelopt}),
         .format = pick(random, {Packing::modelopt, Packing::compressed_tensors}),
         .threads = 1,
         .shards = {.durability = Durability::cached}});

    for (const auto& [module, values] : weights) {
      const HostMatrix matrix = Checkpoint(out).matrix(module, kShape);
      // Engines divide by it, and may flush subnormals to zero.
      EXPECT_TRUE(std::isnormal(matrix.global_scale)) << matrix.global_scale;
      const std::vector<float> decoded = decode_matrix(matrix);
      for (int64_t block = 0; block < kShape.size() / kNvfp4Block; ++block) {
        EXPECT_THAT(matrix.block_scales[block], testing::AllOf(testing::Gt(0), testing::Lt(0x7F)));
        double largest = 0;
        double error = 0;
        for (int64_t i = block * kNvfp4Block; i < (block + 1) * kNvfp4Block; ++i) {
          largest = std::max<double>(largest, std::abs(values[i]));
          error += std::pow(double{decoded[i]} - values[i], 2);
        }
        // No weight is further from a code than one scale, which is a sixth of the largest weight
        // but for its own rounding: a sixteenth, or among the subnormals a step.
        const double scale = largest / 6 * 17 / 16 + 3 * double{kE4m3Least} * matrix.global_scale;
        EXPECT_LE(std::sqrt(error / kNvfp4Block), scale) << module << ", block " << block;
        EXPECT_TRUE(largest > 0 || error == 0);
      }
    }
  });
}

TEST_F(Quantize, KeepsAPredictionLayerThatHasAFileOfItsOwn) {
  put(source / "config.json", kSmallGlm);
  write_random_checkpoint(source, 0, true);
  run({.threads = 1});
  const Blobs whole = tensors_in(source);
  const Blobs expected = tensors_in(out);

  std::map<std::string, Blobs> files;
  for (const auto& [name, blob] : whole) {
    const bool predicts = name.starts_with("model.layers.12.");
    files[predicts ? "mtp.safetensors" : "trunk.safetensors"][name] = blob;
    EXPECT_TRUE(expected.contains(name) && (!predicts || expected.at(name) == blob)) << name;
  }
  ASSERT_GT(files["mtp.safetensors"].size(), 20);
  fs::remove(source / "model.safetensors");
  for (const bool listed : {true, false}) {
    Json index;
    for (const auto& [file, blobs] : files) {
      put_tensors(source / file, blobs);
      for (const auto& [name, blob] : blobs) {
        if (listed || file == "trunk.safetensors") {
          index["weight_map"][name] = file;
        }
      }
    }
    put(source / "model.safetensors.index.json", index.dump());
    fs::remove_all(out);
    run({.threads = 1});
    EXPECT_TRUE(tensors_in(out) == expected) << (listed ? "in the index" : "not in the index");
  }
}

TEST_F(Quantize, KeepsLayersThatAreNvfp4Already) {
  put_model(source, kSmallGlm);
  run();
  EXPECT_ERROR(quantize_checkpoint(out, root / "more"), "nothing to quantize");
  edit_tensors(out, [](Blobs& blobs) {
    blobs["model.layers.1.mlp.experts.0.up_proj.input_scale"] = f32({}, {0.03F});
  });
  quantize_checkpoint(out, root / "more", {.also = {"o_proj"}});
  const Blobs more = tensors_in(root / "more");
  for (const auto& [name, blob] : tensors_in(out)) {
    EXPECT_EQ(more.at(name) == blob, !name.ends_with("o_proj.weight")) << name;
  }
}

TEST_F(Quantize, CopiesTheOtherFiles) {
  put_model(source, kSmallGlm);
  put(root / "blob", "tokens");
  fs::create_symlink("../blob", source / "tokenizer.json");
  put(source / "additional_chat_templates" / "tools.jinja", "template");
  put(source / "pytorch_model.bin", "the same weights");
  put_tensors(source / "mtp.safetensors", {{"model.layers.12.enorm.weight", f32({32})}});
  EXPECT_EQ(run()["skipped_files"], Json::array({"pytorch_model.bin"}));
  EXPECT_FALSE(fs::is_symlink(out / "tokenizer.json"));
  EXPECT_EQ(contents(out / "tokenizer.json"), "tokens");
  EXPECT_EQ(contents(out / "additional_chat_templates" / "tools.jinja"), "template");
  EXPECT_TRUE(tensors_in(out).at("model.layers.12.enorm.weight") ==
              f32({32}, std::vector<float>(32)));
  Json config = read_json(out / "config.json");
  EXPECT_EQ(config.erase("quantization_config"), 1);
  EXPECT_EQ(config, read_json(source / "config.json"));
}

TEST_F(Quantize, AFailureLeavesNothingAndHarmsNothing) {
  put_model(source, kSmallLlama);
  for (const char* pattern : {"o_prj", "proj", "embed_tokens", "lm_head", ""}) {
    EXPECT_ERROR(run({.also = {"o_proj", pattern}}), str("'", pattern, "' matches no layer"));
  }
  EXPECT_ERROR(run({.on_progress = [](int64_t, int64_t) { fail("cancelled"); }}), "cancelled");
  EXPECT_FALSE(fs::exists(out));
  EXPECT_ERROR(quantize_checkpoint(source, source / "."), "is the source");
  put(root / "used" / "notes", "mine");
  EXPECT_ERROR(quantize_checkpoint(source, root / "used"), "already holds notes");
  EXPECT_EQ(names_in(root / "used"), std::set<std::string>{"notes"});

  edit_tensors(source, [](Blobs& blobs) {
    blobs["model.layers.1.mlp.up_proj.weight"] = f32({768, 128}, {1, NAN, 2});
  });
  EXPECT_ERROR(run(), "model.layers.1.mlp.up_proj.weight holds a NaN");
  EXPECT_FALSE(fs::exists(out));
}

std::string leaf_of(const std::string& name) {
  return name.substr(name.rfind('.') + 1);
}

/// The name of the module that an engine builds for a checkpoint's layer.
std::string engine_name(const std::string& module, const std::string& fused_latents) {
  if (const size_t experts = module.find(".experts."); experts != std::string::npos) {
    return module.substr(0, experts) + ".experts";
  }
  const std::string leaf = leaf_of(module);
  const std::string parent = module.substr(0, module.size() - leaf.size());
  if (leaf == "q_a_proj" || leaf == "kv_a_proj_with_mqa") {
    return parent + fused_latents;
  }
  return leaf == "gate_proj" || leaf == "up_proj" ? parent + "gate_up_proj" : module;
}

bool sglang_excludes(const std::string& pattern, const std::string& module) {
  const std::string name = engine_name(module, "fused_qkv_a_proj_with_mqa");
  const std::set<std::string> in_every_layer = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
                                                "kv_b_proj"};
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         (in_every_layer.contains(leaf_of(pattern)) &&
          leaf_of(name).find(leaf_of(pattern)) != std::string::npos);
}

bool vllm_excludes(const std::string& pattern, const std::string& module) {
  const std::string name = engine_name(module, "fused_qkv_a_proj");
  return name.find(pattern) != std::string::npos ||
         ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

TEST_F(Quantize, BothEnginesReadTheIgnoreListAsTheTensorsAre) {
  put_glm_with_prediction_layer();
  const std::vector<std::vector<std::string>> recipes = {
      {},
      {"o_proj", "q_b_proj"},
      {"layers.1.self_attn.q_?_proj", "layers.0.mlp.down_proj", "layers.10.*.kv_b_proj"},
      {"shared_experts.up_proj", "layers.0.mlp", "lm_head", "wq_b"}};
  for (const std::vector<std::string>& also : recipes) {
    fs::remove_all(out);
    run({.also = also});
    const Json ignored = read_json(out / "config.json")["quantization_config"]["ignore"];
    EXPECT_EQ(read_json(out / "hf_quant_config.json")["quantization"]["exclude_modules"], ignored);
    for (const auto& [name, blob] : tensors_in(out)) {
      if (blob.shape.size() != 2 || !name.ends_with(".weight")) {
        continue;
      }
      const std::string module = name.substr(0, name.rfind('.'));
      for (const auto excludes : {sglang_excludes, vllm_excludes}) {
        const auto covers = [&](const Json& pattern) { return excludes(pattern, module); };
        EXPECT_EQ(std::any_of(ignored.begin(), ignored.end(), covers), blob.dtype != "U8") << name;
      }
    }
  }
}

TEST_F(Quantize, InspectListsProblemsInsteadOfFailing) {
  put_model(source, kSmallLlama);
  run();
  edit_tensors(out, [](Blobs& blobs) {
    blobs["model.layers.1.mlp.up_proj.weight_scale"].bytes[17] = 0x7F;
    blobs.erase("model.norm.weight");
  });
  const Json problems = Json::parse(inspect_checkpoint(out))["problems"];
  ASSERT_EQ(problems.size(), 2);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "model.norm.weight is missing", problems[0].dump());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "NaN scale in row 2", problems[1].dump());

  fs::resize_file(source / "model.safetensors", 100'000);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "is truncated", inspect_checkpoint(source));
}

}  // namespace
}  // namespace nybble::scratch
