// The estimates against the arena's own count, on models so small that activations are most of it.

#include "plan/memory.h"

#include <gtest/gtest.h>

#include "engine/engine.h"
#include "thread_ranks.h"
#include "tiny_model.h"
#include "train/sft.h"

namespace nybble::plan {
namespace {

constexpr const char* kLlama = R"("model_type": "llama", "num_hidden_layers": 3,
  "num_key_value_heads": 2, "head_dim": 32)";

constexpr const char* kDeepSeek = R"("model_type": "deepseek_v3", "num_hidden_layers": 2,
  "first_k_dense_replace": 0, "n_routed_experts": 8, "num_experts_per_tok": 6, "n_group": 1,
  "topk_group": 1, "moe_intermediate_size": 64, "q_lora_rank": null, "kv_lora_rank": 16,
  "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "num_key_value_heads": 4)";

constexpr int kLength = 49;
constexpr int kSequences = 32;

struct Case {
  std::string name;
  const char* settings = nullptr;
  AdapterOptions adapter{.rank = 4};
  bool recompute = true;
  Offload offload;
  Layout layout{1, 1, 1};
};

std::ostream& operator<<(std::ostream& out, const Case& test_case) {
  return out << test_case.name;
}

class MemoryTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override { tiny::write_model(folder(), GetParam().settings); }

  std::filesystem::path folder() const { return root_ / "model"; }

 private:
  tiny::Folder root_;
};

/// On the CPU, matrices are the files' pages, so the arena holds all but the weights, and what
/// is offloaded too.
TEST_P(MemoryTest, TrainingIsWithinATenth) {
  const Case& given = GetParam();
  const bool sweeps = MemoryUse{.offload = given.offload}.sweeps();
  const plan::Setup setup{.layout = given.layout,
                          .ranks = given.layout.fewest_ranks(),
                          .sequences = kSequences,
                          .batch_tokens = 8 * kLength,
                          .offload = given.offload,
                          .sweep_tokens = sweeps ? kSequences * kLength : 0};
  Random random(1);
  std::vector<Example> examples(kSequences);
  for (Example& example : examples) {
    example = Example::from(tiny::random_tokens(random, kLength), 1);
  }

  std::vector<double> device(setup.ranks);
  int64_t parameters = 0;
  run_ranks(setup.ranks, [&](const Communicator& world) {
    ModelOptions options{.device = {.device = "cpu"}};
    options.memory = {.offload = given.offload, .sweep_tokens = setup.sweep_tokens};
    options.ranks = world;
    options.layout = given.layout;
    Model model(folder(), options);
    const int64_t before = model.backend().arena().live_bytes();
    Adapter adapter = Adapter::create(model.adapter_base(), given.adapter);
    Trainer trainer(model, &adapter,
                    {.batch_tokens = setup.batch_tokens, .recompute = given.recompute});
    sft_step(trainer, examples, 1e-3F);
    device[world.rank()] = model.backend().arena().peak_bytes() - before;
    if (world.rank() == 0) {
      parameters = adapter.parameters().count();
    }
  });

  const Outline outline(folder());
  const Job job{.adapter = new_adapter_form(outline.table(), given.adapter),
                .reply_tokens = kLength,
                .recompute = given.recompute};
  const Share share(outline, job.adapter, given.layout);
  const Memory memory = estimate_memory(share, job, setup, Gpu());
  EXPECT_EQ(share.adapter_values(), parameters);
  const int64_t estimate = memory.device.total() - memory.device.weights + memory.host.total();
  EXPECT_NEAR(estimate / device.front(), 1, 0.1);
}

INSTANTIATE_TEST_SUITE_P(
    Jobs, MemoryTest,
    testing::Values(
        Case{"glm", tiny::kGlm},
        Case{"glm_experts", tiny::kGlm, {.rank = 4, .targets = {"experts"}, .shared_outer = true}},
        Case{"glm_not_recomputed", tiny::kGlm, {.rank = 4}, false},
        Case{"glm_offloaded", tiny::kGlm, {.rank = 4}, true, {true, true, true}},
        Case{"glm_on_two_ranks", tiny::kGlm, {.rank = 4}, true, {}, {2, 2, 1}},
        Case{"deepseek", kDeepSeek},
        Case{"deepseek_in_cut_experts", kDeepSeek, {.rank = 4}, true, {}, {2, 2, 2}},
        Case{"qwen", tiny::kQwen},
        Case{"qwen_attention", tiny::kQwen, {.rank = 8, .targets = {"attention", "lm_head"}}},
        Case{"llama", kLlama},
        Case{"llama_on_two_ranks", kLlama, {.rank = 4}, true, {}, {2, 1, 1}}),
    testing::PrintToStringParamName());

TEST(EngineMemoryTest, ServingIsWithinATenth) {
  for (const char* settings : {tiny::kGlm, tiny::kQwen, kDeepSeek}) {
    const tiny::Folder root;
    tiny::write_model(root / "model", settings);
    const Model model(root / "model", {.device = {.device = "cpu"}});
    const int64_t before = model.backend().arena().live_bytes();
    const Job job{.kind = JobKind::serve, .prompt_tokens = 64, .reply_tokens = 4};
    const plan::Setup setup{.sequences = 8, .batch_tokens = 256, .cache_tokens = 1024};
    Random random(1);
    std::vector<Request> requests(setup.sequences);
    for (Request& request : requests) {
      request = {.prompt = tiny::random_tokens(random, 64), .max_tokens = job.reply_tokens};
    }
    Engine(model, {.batch_tokens = setup.batch_tokens, .cache_tokens = setup.cache_tokens})
        .generate(requests, nullptr);

    const Outline outline(root / "model");
    const Parts parts = estimate_memory({outline, {}, setup.layout}, job, setup, Gpu()).device;
    const double measured = model.backend().arena().peak_bytes() - before;
    EXPECT_NEAR((parts.cache + parts.activations) / measured, 1, 0.1) << settings;
  }
}

TEST(EngineMemoryTest, ScoringIsWithinAFifth) {
  for (const char* settings : {tiny::kGlm, tiny::kQwen, kDeepSeek}) {
    const tiny::Folder root;
    tiny::write_model(root / "model", settings);
    const Model model(root / "model", {.device = {.device = "cpu"}});
    const int64_t before = model.backend().arena().live_bytes();
    Random random(1);
    const Example example = Example::from(tiny::random_tokens(random, 257), 256);
    score(model, {&example, 1}, {});

    const Outline outline(root / "model");
    const Job job{.kind = JobKind::score, .prompt_tokens = 256, .reply_tokens = 1};
    const plan::Setup setup{.batch_tokens = 256};
    const Parts parts = estimate_memory({outline, {}, setup.layout}, job, setup, Gpu()).device;
    const double measured = model.backend().arena().peak_bytes() - before;
    EXPECT_NEAR(parts.activations / measured, 1, 0.2) << settings;  // the start check's allowance
  }
}

}  // namespace
}  // namespace nybble::plan
