// Streamed weights and offloaded state give the bits of resident ones.

#include <gmock/gmock.h>

#include <algorithm>

#include "engine/engine.h"
#include "engine/sweep.h"
#include "nn/cpu_experts.h"
#include "nn/streamed_weights.h"
#include "nn/weight_survey.h"
#include "thread_ranks.h"
#include "tiny_model.h"
#include "train/gradients.h"
#include "train/sft.h"

namespace nybble {
namespace {

/// Widths that Hopper keeps in tiles, and layers that share selections on both sides of an owner.
constexpr const char* kDeepGlm = R"({"model_type": "glm_moe_dsa", "num_hidden_layers": 6,
  "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 101,
  "first_k_dense_replace": 1, "n_routed_experts": 12, "num_experts_per_tok": 2,
  "moe_intermediate_size": 64, "q_lora_rank": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 16,
  "qk_rope_head_dim": 16, "v_head_dim": 32, "index_n_heads": 4, "index_head_dim": 32,
  "index_topk": 8, "index_topk_pattern": "FSSFSS", "initializer_range": 0.15})";

constexpr Offload kEverything{true, true, true, true};
constexpr int64_t kPlenty = int64_t{1} << 30;

std::vector<Example> examples() {
  Random random(4);
  std::vector<Example> made;
  for (const int length : {30, 17, 5, 24, 12}) {
    made.push_back(Example::from(tiny::random_tokens(random, length), 2));
  }
  return made;
}

/// Gradients and then log-probabilities after some steps, in four micro-batches.
std::vector<float> training_results(Model& model, const AdapterOptions& options) {
  Adapter adapter = tiny::random_adapter(model, 1, options);
  Trainer trainer(model, &adapter, {.batch_tokens = 24});
  sft_step(trainer, examples(), 1e-2F);
  sft_step(trainer, examples(), 1e-2F);
  std::vector<float> results = flat_gradients(trainer);
  for (const std::vector<float>& row : score(model, examples(), trainer.scoring())) {
    results.insert(results.end(), row.begin(), row.end());
  }
  return results;
}

std::vector<float> generated_logprobs(const Model& model,
                                      const std::string& targets = "all-linear") {
  const Adapter adapter = tiny::random_adapter(model, 2, {.rank = 4, .targets = {targets}});
  std::vector<Request> requests;
  for (const Example& example : examples()) {
    requests.push_back({.prompt = example.tokens, .max_tokens = 7, .sampling = {.seed = 3}});
  }
  std::vector<float> logprobs;
  for (const Completion& completion :
       Engine(model, {.max_running = 2}).generate(requests, &adapter)) {
    logprobs.insert(logprobs.end(), completion.logprobs.begin(), completion.logprobs.end());
  }
  return logprobs;
}

class StreamingTest : public testing::TestWithParam<tiny::Case> {
 protected:
  void SetUp() override {
    if (const auto obstacle = gpu_obstacle(); obstacle && GetParam().device.device == "cuda") {
      GTEST_SKIP() << *obstacle;
    }
    if (GetParam().settings == tiny::kGlm) {
      std::filesystem::create_directories(folder_ / "dense");
      std::ofstream(folder_ / "dense" / "config.json") << kDeepGlm;
      write_random_checkpoint(folder_ / "dense", 1, false);
    } else {
      tiny::write_model(folder_ / "dense", GetParam().settings);
    }
    quantize_checkpoint(folder_ / "dense", folder_ / "model", {.also = {"o_proj"}});
    backend_ = open_backend(GetParam().device);
  }

  std::unique_ptr<Model> open(const MemoryOptions& memory, const char* name = "model") const {
    return std::make_unique<Model>(
        folder_ / name,
        ModelOptions{.device = GetParam().device, .backend = backend_, .memory = memory});
  }

  WeightSizes sizes_of(const Model& model) const {
    const AdapterBase base = model.adapter_base();
    return WeightSurvey(backend_->link(), *base.table,
                        CheckpointSource(*backend_, *base.checkpoint))
        .sizes;
  }

  /// From the least to nearly all, with the rest in the files, on the host, or in both.
  std::vector<WeightLimits> limits_for(const Model& model) const {
    const WeightSizes sizes = sizes_of(model);
    const auto between = [&](int64_t percent) {
      return sizes.least() + (sizes.total() - 1 - sizes.least()) * percent / 100;
    };
    return {{between(0), 0},  {between(0), kPlenty},  {between(10), sizes.total() / 2},
            {between(30), 0}, {between(45), kPlenty}, {between(100), sizes.total() / 3}};
  }

  tiny::Folder folder_;
  std::shared_ptr<Backend> backend_;
};

const AdapterOptions kEverywhere{
    .rank = 8, .targets = {"all-linear", "lm_head", "gate"}, .shared_outer = true};

TEST_P(StreamingTest, TrainingAndGenerationKeepTheirBitsWithinAnyLimit) {
  const auto resident = open({});
  ASSERT_FALSE(resident->memory().sweeps());
  const std::vector<float> trained = training_results(*resident, kEverywhere);
  const std::vector<float> generated = generated_logprobs(*resident);
  for (const WeightLimits& limits : limits_for(*resident)) {
    SCOPED_TRACE(str(*limits.device, " and ", *limits.host, " bytes"));
    const auto streamed = open({.weights = limits});
    EXPECT_TRUE(streamed->memory().streamed);
    EXPECT_LE(streamed->weight_bytes(), *limits.device);
    EXPECT_TRUE(training_results(*streamed, kEverywhere) == trained);
    EXPECT_EQ(generated_logprobs(*streamed), generated);
  }
}

TEST_P(StreamingTest, UnquantizedExpertsStreamToo) {
  const auto resident = open({}, "dense");
  const auto streamed = open({.weights = limits_for(*resident)[4]}, "dense");
  EXPECT_TRUE(training_results(*streamed, kEverywhere) == training_results(*resident, kEverywhere));
  EXPECT_EQ(generated_logprobs(*streamed), generated_logprobs(*resident));
}

TEST_P(StreamingTest, StateOnTheHostAndShortSweepsChangeNoBit) {
  const auto resident = open({});
  const auto offloaded = open({.offload = kEverything, .sweep_tokens = 72});
  const AdapterOptions late{.rank = 4, .targets = {"layers.1.self_attn.o_proj"}};
  const AdapterOptions head{.rank = 4, .targets = {"lm_head"}};
  for (const AdapterOptions& options : {kEverywhere, late, head}) {
    EXPECT_TRUE(training_results(*offloaded, options) == training_results(*resident, options))
        << options.targets.front();
  }
  EXPECT_EQ(generated_logprobs(*offloaded), generated_logprobs(*resident));
}

TEST_P(StreamingTest, AStepFetchesALayerOnceInEachDirection) {
  const WeightSizes sizes = sizes_of(*open({}));
  for (const WeightLimits& limits : limits_for(*open({}))) {
    const auto model = open({.weights = limits});
    Adapter adapter = Adapter::create(model->adapter_base(), {.rank = 4});
    Trainer trainer(*model, &adapter, {.batch_tokens = 24});
    sft_step(trainer, examples(), 1e-3F);
    const WeightTraffic traffic = traffic_of(model->weights());
    EXPECT_LE(traffic.from_host + traffic.from_files, 2 * sizes.total()) << *limits.device;
    EXPECT_EQ(traffic.from_host == 0, *limits.host == 0);
    EXPECT_TRUE(traffic.from_files == 0 || *limits.host != kPlenty);
  }
}

TEST_P(StreamingTest, TheDeviceHoldsWhatTheStoreSaysAndTooLittleIsRefused) {
  const WeightSizes sizes = sizes_of(*open({}));
  const int64_t before = backend_->arena().live_bytes();
  const auto model = open({.weights = {sizes.least(), 0}});
  constexpr int64_t kFrequencies = 256;
  EXPECT_LE(backend_->arena().live_bytes() - before, model->weight_bytes() + kFrequencies);
  EXPECT_THAT([&] { open({.weights = {sizes.least() - 1}}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("give at least")));
}

TEST_P(StreamingTest, TheCpuTakesMissingExpertsUnlessTheyAreAdapted) {
  if (GetParam().settings != tiny::kGlm) {
    GTEST_SKIP() << "this model's one layer of experts leaves none missing";
  }
  const auto resident = open({});
  WeightLimits limits = limits_for(*resident)[4];
  limits.cpu_threads = 1;
  const auto helped = open({.weights = limits});
  EXPECT_EQ(generated_logprobs(*helped), generated_logprobs(*resident));
  EXPECT_EQ(traffic_of(helped->weights()).left_to_cpu, 0);

  // One token's draw cannot lead the two apart. A GPU sums in another order than the CPU.
  const auto first_logprobs = [](const Model& model) {
    std::vector<float> logprobs;
    for (const Example& example : examples()) {
      const Request request{
          .prompt = {example.tokens[0]}, .max_tokens = 1, .sampling = {.seed = 3}};
      logprobs.push_back(Engine(model, {}).generate({&request, 1}, nullptr).front().logprobs[0]);
    }
    return logprobs;
  };
  const double error = relative_error(first_logprobs(*helped), first_logprobs(*resident));
  EXPECT_LE(error, backend_->device() == "cpu" ? 0 : 0.01);
  EXPECT_GT(traffic_of(helped->weights()).left_to_cpu, 0);
}

TEST_P(StreamingTest, RanksStreamTheirOwnSharesEvenIfSomeNeedNot) {
  if (GetParam().name != "glm_cpu_bf16") {
    GTEST_SKIP() << "one case is enough for the ranks' agreement";
  }
  run_ranks(4, [&](const Communicator& world) {
    ModelOptions options{.ranks = world, .layout = {.tp = 2, .ep = 2, .etp = 2}};
    Model resident(folder_ / "model", options);
    if (world.rank() < 3) {
      options.memory.weights.device = resident.weight_bytes() * (4 + world.rank()) / 10;
    }
    Model streamed(folder_ / "model", options);
    EXPECT_TRUE(streamed.memory().streamed);
    EXPECT_EQ(streamed.weights().streams(), world.rank() < 3);
    const auto gradients = [](Model& model) {
      Adapter adapter = Adapter::create(model.adapter_base(), {.rank = 4});
      Trainer trainer(model, &adapter, {.batch_tokens = 24});
      sft_step(trainer, examples(), 1e-2F);
      sft_gradients(trainer, examples());
      return trainer.whole_gradients();
    };
    EXPECT_TRUE(gradients(streamed) == gradients(resident));
  });
}

TEST(Sweeps, AreAsFewAsTheBoundAllowsAndAboutEqual) {
  EXPECT_EQ(packs_per_sweep(14, 100, 1450), 14);
  EXPECT_EQ(packs_per_sweep(16, 100, 1450), 8);
  EXPECT_EQ(packs_per_sweep(29, 100, 1450), 10);
  EXPECT_EQ(packs_per_sweep(3, 100, 0), 1);
}

TEST(MissBalance, GivesEachSideWhatItCanFinishInTheSameTime) {
  const std::vector<Demand> eight(8, {0, 1});
  MissBalance balance;
  balance.note_cpu(eight, 8);
  balance.note_link(8, 24);
  EXPECT_EQ(balance.for_cpu(eight), 6);
  EXPECT_EQ(balance.for_cpu(std::vector<Demand>(2, {0, 100})), 0);
}

INSTANTIATE_TEST_SUITE_P(Models, StreamingTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
