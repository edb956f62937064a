// Models on several ranks, against the same on one.

#include "train/sharded.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <fstream>

#include "drawn_model.h"
#include "engine/answers.h"
#include "models/sharding.h"
#include "train/distill.h"
#include "train/student.h"

namespace nybble::sharded {
namespace {

/// What f32's 2^-24 grows to in a few layers and their gradients.
constexpr double kRounding = 2e-5;
const DeviceOptions kExact{"cpu", DType::f32};

/// A whole config, with the heads and the tiles that Hopper's kernels take.
constexpr const char* kGlmHeads = R"({"model_type": "glm_moe_dsa", "num_hidden_layers": 3,
  "vocab_size": 101, "hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 64,
  "first_k_dense_replace": 1, "n_routed_experts": 9, "num_experts_per_tok": 2,
  "n_shared_experts": 4, "moe_intermediate_size": 128, "q_lora_rank": 64, "kv_lora_rank": 512,
  "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64, "index_n_heads": 32,
  "index_head_dim": 128, "index_topk": 32, "index_topk_pattern": "FSF",
  "initializer_range": 0.05})";

struct Case {
  const char* family = nullptr;
  const char* settings = nullptr;
  Ranks ranks;
};

std::ostream& operator<<(std::ostream& out, const Case& test) {
  const auto [tp, ep, etp] = test.ranks.layout;
  return out << test.family << "_" << test.ranks.count << "_ranks_tp" << tp << "_ep" << ep << "_etp"
             << etp;
}

class ShardedTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (GetParam().settings == kGlmHeads) {
      std::filesystem::create_directories(dense());
      std::ofstream(dense() / "config.json") << kGlmHeads;
      write_random_checkpoint(dense(), 1);
    } else {
      tiny::write_model(dense(), GetParam().settings, GetParam().settings == kGlm);
    }
    quantize_checkpoint(dense(), packed(), {.also = {"o_proj"}});
  }

  std::filesystem::path dense() const { return folder_ / "dense"; }
  std::filesystem::path packed() const { return folder_ / "packed"; }

  /// What rank 0 finds.
  Named find(Ranks ranks, const ModelOptions& options, const std::function<Named(Model&)>& work) {
    Named found;
    on_ranks(ranks, options.trainable ? dense() : packed(), options, [&](Model& model) {
      Named own = work(model);
      if (leads(model)) {
        found = std::move(own);
      }
    });
    return found;
  }

  void expect_one_ranks(const std::function<Named(Model&)>& work,
                        const ModelOptions& options = {kExact}) {
    expect_close(find(GetParam().ranks, options, work), find(kOne, options, work), kRounding);
  }

  void expect_the_samplers_bits(const DeviceOptions& device);

 private:
  tiny::Folder folder_;
};

Named scores_and_gradients(Model& model, bool shared_outer = false) {
  Adapter adapter = random_adapter(model, 1, shared_outer);
  Trainer trainer(model, &adapter, {.batch_tokens = 32});
  sft_gradients(trainer, some_examples());
  Named found = trainer.whole_gradients();
  found["logprobs"] = joined(score(model, some_examples(), {&adapter}));
  return found;
}

TEST_P(ShardedTest, ScoresAndGradientsAreOneRanks) {
  for (const bool shared_outer : {false, true}) {
    expect_one_ranks([&](Model& model) { return scores_and_gradients(model, shared_outer); });
  }
}

TEST_P(ShardedTest, TenClippedStepsAreOneRanks) {
  expect_one_ranks([](Model& model) {
    Adapter adapter = Adapter::create(model.adapter_base(), everywhere(model));
    Trainer trainer(model, &adapter, {.optimizer = {.max_gradient_norm = 0.1F}});
    Named found;
    for (int step = 0; step < 10; ++step) {
      const SftMetrics metrics = sft_step(trainer, some_examples(step % 2), 3e-3F);
      EXPECT_GT(metrics.gradient_norm, 0.1);
      found["losses"].push_back(static_cast<float>(metrics.loss));
      found["norms"].push_back(static_cast<float>(metrics.gradient_norm));
    }
    EXPECT_LT(found["losses"][8], found["losses"][0] - 0.5);
    found["logprobs"] = joined(score(model, some_examples(), {&adapter}));
    return found;
  });
}

TEST_P(ShardedTest, EveryWeightsGradientIsOneRanks) {
  const auto gradients = [](Model& model) {
    Trainer trainer(model, nullptr, {.recompute = false});
    sft_gradients(trainer, some_examples());
    Named found = trainer.whole_gradients();
    // A bias on all keys moves no softmax, so rounding is most of its gradient.
    std::erase_if(found, [](const auto& entry) { return entry.first.ends_with("k_proj.bias"); });
    return found;
  };
  expect_one_ranks(gradients, {.device = kExact, .trainable = true});
}

TEST_P(ShardedTest, DistillationIsOneRanks) {
  expect_one_ranks([&](Model& teacher) {
    Student student(dense(), {}, &teacher, false);
    Adapter adapter = random_adapter(student.model(), 1);
    Trainer trainer(student.model(), &adapter, adapter.parameters(), {.batch_tokens = 32});
    const Divergences figures =
        distill_gradients(trainer, LiveTeacher({&teacher}), some_examples());
    Named found = trainer.whole_gradients();
    found["kl"] = figures.kl;
    return found;
  });
}

void ShardedTest::expect_the_samplers_bits(const DeviceOptions& device) {
  Random random(3);
  std::vector<Request> requests;
  for (const int length : {1, 7, 9, 70}) {
    requests.push_back({.prompt = tiny::random_tokens(random, length),
                        .max_tokens = random.between(3, 8),
                        .sampling = {.temperature = 0.6F, .seed = random.bits()}});
  }
  on_ranks(GetParam().ranks, packed(), {device}, [&](Model& model) {
    Adapter adapter = random_adapter(model, 1);
    const bool one_replica = model.shard().replicas.size() == 1;  // several cannot draft
    const int64_t drafts = one_replica ? model.config().prediction_layers * 2 : 0;
    const auto completions = Engine(model, {.batch_tokens = 23}).generate(requests, &adapter);
    expect_same(Engine(model, {.draft_steps = drafts}).generate(requests, &adapter), completions);

    std::vector<Example> examples;
    examples.reserve(requests.size());
    for (size_t index = 0; index < requests.size(); ++index) {
      examples.push_back(as_example(requests[index], completions[index]));
    }
    Trainer(model, &adapter)
        .compute_gradients(examples, 0.6F, [&](size_t index, TargetScores scores, TargetGradients) {
          EXPECT_THAT(completions[index].logprobs,
                      testing::ElementsAreArray(scores.logprobs.begin(), scores.logprobs.end()));
        });
  });
}

TEST_P(ShardedTest, TheTrainerGivesTheSamplersBits) {
  expect_the_samplers_bits({"cpu", DType::bf16});
}

TEST_P(ShardedTest, StreamingAndOffloadingChangeNoBit) {
  std::atomic<int64_t> fewest = INT64_MAX;
  const Named resident = find(GetParam().ranks, {{"cpu"}}, [&](Model& model) {
    fewest =
        std::ranges::min(model.shard().ranks.all_gather_values<int64_t>({model.weight_bytes()}));
    return scores_and_gradients(model);
  });
  const MemoryOptions memory{{.device = fewest * 9 / 10}, Offload{true, true, true, true}, 64};
  const auto streamed = [](Model& model) {
    EXPECT_TRUE(model.memory().streamed);
    return scores_and_gradients(model);
  };
  EXPECT_EQ(find(GetParam().ranks, {.device = {"cpu"}, .memory = memory}, streamed), resident);
}

TEST_P(ShardedTest, EachRowOfAMixedBatchHasItsOwnAdaptersBits) {
  on_ranks(GetParam().ranks, packed(), {{"cpu"}}, [&](Model& model) {
    const Adapter first = random_adapter(model, 1);
    const Adapter second = random_adapter(model, 2);
    const Context ctx = model.context();
    const KvCache cache(model.backend(), ctx.activations, model.cache_widths(), {3, 16});
    const std::vector<Token> tokens{5, 17, 3, 99, 42};
    const int32_t pages[] = {0, 1, 2};
    std::vector<Segment> segments;
    for (const int32_t& page : pages) {
      segments.push_back({tokens, 0, {&page, 1}, page - 1});
    }
    const auto logits = [&](std::span<const Segment> some, const std::vector<int32_t>& outputs,
                            const std::function<Adapters(const Batch&)>& choose) {
      const Batch batch = pack_batch(model.backend(), some, outputs, &cache);
      const Adapters adapters = choose(batch);
      const Var states = model.forward(ctx, batch, adapters);
      return model.backend().download<float>(
          model.logits(ctx, states, adapters.of_rows(model.backend(), batch.outputs)).value);
    };
    std::vector<std::vector<float>> alone;
    for (const Adapter* adapter : {static_cast<const Adapter*>(nullptr), &first, &second}) {
      alone.push_back(logits({segments.data(), 1}, {4}, [&](const Batch&) { return adapter; }));
    }
    const auto mixed = [&](const Batch& batch) {
      return Adapters({&first, &second}, batch.owners);
    };
    EXPECT_EQ(logits(segments, {4, 9, 14}, mixed), joined(alone));
  });
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, ShardedTest,
    testing::Values(Case{"glm", kGlm, {2, {2}}}, Case{"glm", kGlm, {2, {1, 1, 2}}},
                    Case{"glm", kGlm, {4, {4, 2, 1}}}, Case{"glm", kGlm, kPublished},
                    Case{"glm", kGlm, {8, {1, 8}}}, Case{"deepseek", kDeepSeek, {4, {4, 2, 2}}},
                    Case{"qwen", tiny::kQwen, {2, {1}}}, Case{"qwen", tiny::kQwen, kPublished},
                    Case{"llama", kLlama, {4, {2}}}),
    testing::PrintToStringParamName());

class ShardedOnCuda : public ShardedTest {
 protected:
  void SetUp() override {
    if (const auto obstacle = gpu_obstacle()) {
      GTEST_SKIP() << *obstacle;
    }
    ShardedTest::SetUp();
  }
};

TEST_P(ShardedOnCuda, TheTrainerGivesTheSamplersBits) {
  expect_the_samplers_bits({"cuda", DType::bf16});
}

/// In bf16 a near tie among experts or keys may fall either way, which changes a few tokens much.
/// So this takes the typical tensor's error, and sets it against that of one rank.
TEST_P(ShardedOnCuda, GradientsAreAsNearToExactAsOneRanks) {
  const auto work = [](Model& model) { return scores_and_gradients(model); };
  const Named exact = find(kOne, {kExact}, work);
  const auto typical_error = [&](Ranks ranks) {
    std::vector<double> errors;
    for (const auto& [name, values] : find(ranks, {{"cuda", DType::bf16}}, work)) {
      errors.push_back(values == exact.at(name) ? 0 : relative_error(values, exact.at(name)));
      EXPECT_TRUE(std::isfinite(errors.back())) << name;
    }
    std::ranges::sort(errors);
    return errors[errors.size() / 2];
  };
  const double sharded = typical_error(GetParam().ranks);
  const double alone = typical_error(kOne);
  RecordProperty("errors", str(sharded, " against ", alone));
  EXPECT_LT(sharded, 1.5 * alone);
}

INSTANTIATE_TEST_SUITE_P(Layouts, ShardedOnCuda,
                         testing::Values(Case{"glm", kGlm, kPublished},
                                         Case{"glm", kGlm, {8, {1, 8}}},
                                         Case{"heads", kGlmHeads, {8, {8}}},
                                         Case{"heads", kGlmHeads, kPublished},
                                         Case{"qwen", tiny::kQwen, kPublished}),
                         testing::PrintToStringParamName());

TEST(Sharding, RanksThatNoTokenReachesAreFine) {
  const tiny::Folder folder;
  tiny::write_model(folder / "model", kGlm);
  const auto find = [&](Ranks ranks) {
    Named found;
    on_ranks(ranks, folder / "model", {kExact}, [&](Model& model) {
      const std::vector<float> last_two{0, 0, 0, 0, 0, 0, 0, 9, 9};
      for (const size_t layer : {1, 2}) {
        const auto block = model.weights().block(layer);
        model.backend().write(last_two.data(),
                              block->vectors.at("mlp.gate.e_score_correction_bias"));
      }
      const Named own = scores_and_gradients(model);
      if (leads(model)) {
        found = own;
      }
    });
    return found;
  };
  const Named expected = find(kOne);
  EXPECT_THAT(expected.at("model.layers.1.mlp.experts.6.up_proj.lora_B.weight"), testing::Each(0));
  expect_close(find({4, {4, 2}}), expected, kRounding);
  expect_close(find(kPublished), expected, kRounding);
}

TEST(Sharding, DrawnModelsInDrawnLayoutsGiveOneRanksGradients) {
  for_seeds(12, [](Random& random) {
    const tiny::Folder folder;
    SCOPED_TRACE(draw_config(random, folder / "dense", 5));
    write_random_checkpoint(folder / "dense", random.bits());
    const ModelConfig config = read_model_config(folder / "dense");
    const bool packs = !config.mixture.granite_layout;
    if (packs) {
      quantize_checkpoint(
          folder / "dense", folder / "packed",
          {.recipe = Recipe::all, .threads = 1, .shards = {.durability = Durability::cached}});
    }
    const int count = pick(random, {2, 3, 4, 6});
    const std::vector<Layout> layouts = working_layouts(config, count);
    const Ranks ranks{count, layouts[random.bits() % layouts.size()]};
    const bool shared_outer = config.mixture.experts > 0 && chance(random, 2);
    SCOPED_TRACE(str(ranks.layout, " on ", count, " ranks"));

    const auto find = [&](Ranks some) {
      Named found;
      on_ranks(some, folder / (packs ? "packed" : "dense"), {kExact}, [&](Model& model) {
        const Named own = scores_and_gradients(model, shared_outer);
        if (leads(model)) {
          found = own;
        }
      });
      return found;
    };
    expect_close(find(ranks), find(kOne), kRounding);
  });
}

TEST(Sharding, TheRanksHoldEachExpertOnce) {
  const tiny::Folder folder;
  tiny::write_model(folder / "dense", kGlm);
  quantize_checkpoint(folder / "dense", folder / "model", {});
  const auto expert_bytes = [&](Ranks ranks) {
    std::atomic<int64_t> total = 0;
    on_ranks(ranks, folder / "model", {{"cpu"}}, [&](Model& model) {
      total += model.weights().block(1)->matrices.at("mlp.experts.*.down_proj").weight->bytes();
    });
    return total.load();
  };
  EXPECT_EQ(expert_bytes(kPublished), expert_bytes(kOne));
}

TEST(Sharding, ALayoutThatCannotWorkIsRefusedWithOneThatCan) {
  const tiny::Folder folder;
  tiny::write_model(folder / "glm", kGlm);
  tiny::write_model(folder / "llama", kLlama);
  const ModelConfig glm = read_model_config(folder / "glm");
  const auto refusal = [](const ModelConfig& config, Layout layout, int ranks) -> std::string {
    try {
      fit_layout(config, layout, ranks);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  using testing::EndsWith;
  EXPECT_THAT(refusal(glm, {8}, 8),
              EndsWith("4 attention heads. One that can is --tp 4 --ep 8 --etp 1"));
  EXPECT_THAT(refusal(glm, {1, 16}, 16),
              EndsWith("9 experts. One that can is --tp 1 --ep 8 --etp 2"));
  EXPECT_THAT(refusal(glm, {1, 1, 4}, 4), EndsWith("has 2. One that can is --tp 1 --ep 2 --etp 2"));
  EXPECT_THAT(refusal(glm, {4}, 6),
              EndsWith("multiple of 4 ranks. One that can is --tp 2 --ep 3 --etp 1"));
  EXPECT_THAT(refusal(read_model_config(folder / "llama"), {1, 2}, 2),
              EndsWith("no experts. One that can is --tp 2 --ep 1 --etp 1"));
  EXPECT_THAT(refusal(glm, {0}, 1), testing::HasSubstr("from 1 to"));
  EXPECT_EQ(fit_layout(glm, {4}, 4), (Layout{4, 4, 1}));
  EXPECT_EQ(fit_layout(glm, {4, 2}, 4), (Layout{4, 2, 2}));
}

}  // namespace
}  // namespace nybble::sharded
