#include "compress/prune.h"

#include <gmock/gmock.h>

#include "compress/prune_statistics.h"
#include "engine/engine.h"
#include "engine/scoring.h"
#include "format/pruning_record.h"
#include "format/settings.h"
#include "tiny_model.h"

namespace nybble {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr const char* kWideGlm = R"("model_type": "glm_moe_dsa", "num_hidden_layers": 2,
  "first_k_dense_replace": 1, "n_routed_experts": 256, "num_experts_per_tok": 8,
  "moe_intermediate_size": 16, "q_lora_rank": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 16,
  "qk_rope_head_dim": 16, "v_head_dim": 32, "index_n_heads": 4, "index_head_dim": 32)";

std::vector<std::vector<Token>> random_rows(uint64_t seed) {
  Random random(seed);
  return {tiny::random_tokens(random, 90), tiny::random_tokens(random, 2),
          tiny::random_tokens(random, 120)};
}

ExpertStatistics statistics_in(const std::filesystem::path& folder) {
  return read_statistics(folder, Settings(folder / kStatisticsFile).text("model", ""),
                         Settings(folder / kPruningRecordFile).integer("source_experts", 0));
}

TEST(PruneChoice, TiesGoToTheLowerNumberAndGroupsKeepEqualShares) {
  const std::vector<double> scores = {9, 7, 8, 7, 0, 1, 0, 0};
  EXPECT_THAT(best_experts(scores, 3, 1), ElementsAre(0, 1, 2));
  EXPECT_THAT(best_experts(scores, 4, 2), ElementsAre(0, 2, 4, 5));
}

TEST(PruneChoice, RefusesCountsThatTheRouterCannotUse) {
  MixtureConfig mixture{.experts = 256, .rule = {.top_k = 8}, .layers = {false, true}};
  const auto refusal = [&](int64_t keep) { return [&, keep] { check_keep(mixture, keep); }; };
  check_keep(mixture, 8);
  EXPECT_THAT(refusal(7), ThrowsMessage<Error>(HasSubstr("num_experts_per_tok")));
  EXPECT_THAT(refusal(256), ThrowsMessage<Error>(HasSubstr("none would go")));

  mixture.rule = {.top_k = 8, .groups = 8, .kept_groups = 2};
  check_keep(mixture, 32);
  for (const int64_t keep : {24, 156}) {
    EXPECT_THAT(refusal(keep),
                ThrowsMessage<Error>(HasSubstr("multiple of 8 (n_group) that is at least 32")));
  }
}

class Prune : public tiny::ModelTest {
 protected:
  static PruneOptions options(int64_t keep) {
    return {.keep = keep,
            .sequences = random_rows(1),
            .model = {GetParam().device},
            .shards = {.durability = Durability::cached}};
  }
};

TEST_P(Prune, SaliencyAgreesWithTheCheckingModeAndDoesNotDependOnBatching) {
  PruneOptions singly = options(3);
  singly.batch_tokens = 1;
  PruneOptions checking = options(3);
  checking.model.device = {"cpu", DType::f32};
  prune_checkpoint(folder() / "model", folder() / "packed", options(3));
  prune_checkpoint(folder() / "model", folder() / "singly", singly);
  prune_checkpoint(folder() / "model", folder() / "checking", checking);

  const ExpertStatistics alone = statistics_in(folder() / "singly");
  const ExpertStatistics exact = statistics_in(folder() / "checking");
  const ExpertStatistics packed = statistics_in(folder() / "packed");
  ASSERT_EQ(std::ssize(packed.layers), std::ranges::count(model().config().mixture.layers, true));
  for (const auto& [index, layer] : packed.layers) {
    EXPECT_EQ(layer.tokens, alone.layers.at(index).tokens);
    EXPECT_EQ(layer.saliency, alone.layers.at(index).saliency);
    for (size_t expert = 0; expert < layer.saliency.size(); ++expert) {
      // bf16 sends a few of an expert's hundred tokens elsewhere.
      const double expected = exact.layers.at(index).saliency[expert];
      EXPECT_NEAR(layer.saliency[expert], expected, 0.1 * expected) << index << " " << expert;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Prune, testing::ValuesIn(tiny::all_cases()), tiny::case_name);

class PruneOnDevice : public testing::TestWithParam<std::string> {};

TEST_P(PruneOnDevice, AnyCountOfExpertsIsServed) {
  if (const auto obstacle = gpu_obstacle(); obstacle && GetParam() == "cuda") {
    GTEST_SKIP() << *obstacle;
  }
  const tiny::Folder folder;
  tiny::write_model(folder / "dense", kWideGlm);
  quantize_checkpoint(folder / "dense", folder / "model");
  PruneOptions options{.sequences = random_rows(1), .model = {{GetParam(), DType::bf16}}};
  for (const int64_t keep : {168, 160, 156, 9, 8}) {
    options.keep = keep;
    prune_checkpoint(folder / "model", folder / str(keep), options);
    options.statistics = folder / "168";

    const Model model(folder / str(keep), options.model);
    ASSERT_EQ(model.config().mixture.experts, keep);
    const std::vector<Request> requests{{.prompt = random_rows(2)[0], .max_tokens = 8}};
    const Completion reply = Engine(model).generate(requests, nullptr).front();
    std::vector<Token> tokens = requests[0].prompt;
    tokens.insert(tokens.end(), reply.tokens.begin(), reply.tokens.end());
    const std::vector examples{Example::from(tokens, std::ssize(requests[0].prompt))};
    ASSERT_EQ(reply.tokens.size(), 8);
    EXPECT_EQ(reply.logprobs, score(model, examples, {}).front()) << keep;
  }
}

INSTANTIATE_TEST_SUITE_P(, PruneOnDevice, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace nybble
