#include "engine/divergence.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "tiny_model.h"

namespace nybble {
namespace {

using DivergenceTest = tiny::ModelTest;
using testing::Each;

std::vector<Example> some_examples() {
  Random random(4);
  return {Example::from(tiny::random_tokens(random, 30), 1),
          Example::from(tiny::random_tokens(random, 1), 1),
          Example::from(tiny::random_tokens(random, 17), 9)};
}

std::vector<double> log_softmax(std::span<const float> logits) {
  double mass = 0;
  for (const float logit : logits) {
    mass += std::exp(double{logit});
  }
  std::vector<double> logprobs;
  for (const float logit : logits) {
    logprobs.push_back(logit - std::log(mass));
  }
  return logprobs;
}

std::vector<float> all_logits(const AdaptedModel& side, const Example& example) {
  const Pack pack = pack_examples({&example, 1}, 1).front();
  return side.model->backend().download<float>(
      side.logits(side.states({&pack, 1}, pack.rows).front()));
}

void expect_the_definition(const AdaptedModel& reference, const AdaptedModel& candidate) {
  const std::vector<Example> examples = some_examples();
  const std::vector<Divergences> results = divergences(reference, candidate, examples);
  EXPECT_TRUE(results[1].kl.empty());
  for (const size_t index : {0, 2}) {
    const std::vector<float> theirs = all_logits(reference, examples[index]);
    const std::vector<float> ours = all_logits(candidate, examples[index]);
    ASSERT_EQ(results[index].kl.size(), examples[index].targets.size());
    for (size_t row = 0; row < results[index].kl.size(); ++row) {
      const size_t size = tiny::kVocabulary;
      const std::vector<double> p = log_softmax(std::span(theirs).subspan(row * size, size));
      const std::vector<double> q = log_softmax(std::span(ours).subspan(row * size, size));
      double kl = 0;
      for (size_t token = 0; token < size; ++token) {
        kl += std::exp(p[token]) * (p[token] - q[token]);
      }
      const Token target = examples[index].tokens[examples[index].targets[row]];
      EXPECT_NEAR(results[index].kl[row], kl, 1e-5);
      EXPECT_NEAR(results[index].reference_logprobs[row], p[target], 1e-5);
      EXPECT_NEAR(results[index].logprobs[row], q[target], 1e-5);
      EXPECT_EQ(results[index].agreements[row] != 0,
                std::ranges::max_element(p) - p.begin() == std::ranges::max_element(q) - q.begin());
    }
  }
  EXPECT_GT(summarize(results).kl, 1e-3);
}

TEST_P(DivergenceTest, FollowsTheDefinitionForAdaptersModelsAndDevices) {
  const Adapter adapter = tiny::random_adapter(model(), 1);
  expect_the_definition({&model(), &adapter}, {&model()});
  const Model same_device(folder() / "dense", {GetParam().device});
  expect_the_definition({&same_device}, {&model()});
  const Model on_cpu(folder() / "dense", {{"cpu", DType::f32}});
  expect_the_definition({&on_cpu}, {&model(), &adapter});
}

TEST_P(DivergenceTest, AModelIsNoDistanceFromItself) {
  const std::vector<Divergences> results = divergences({&model()}, {&model()}, some_examples());
  EXPECT_THAT(results[0].kl, Each(0));
  EXPECT_EQ(summarize(results).top1_agreement, 1);
  EXPECT_EQ(summarize(results).tokens, 29 + 8);
}

TEST_P(DivergenceTest, HasScoringsBitsInAnyBatchAndChunk) {
  const Adapter adapter = tiny::random_adapter(model(), 1);
  Random random(5);
  std::vector<Example> examples(70);
  std::ranges::generate(examples,
                        [&] { return Example::from(tiny::random_tokens(random, 31), 1); });
  ASSERT_GT(head_chunks(model(), 70 * 30).size(), 1);
  const auto together = divergences({&model()}, {&model(), &adapter}, examples);
  const auto last = std::span(examples).last(1);
  EXPECT_EQ(together.back().kl, divergences({&model()}, {&model(), &adapter}, last)[0].kl);
  EXPECT_EQ(together.back().logprobs, score(model(), last, {.adapter = &adapter})[0]);
  EXPECT_EQ(together.back().reference_logprobs, score(model(), last, {})[0]);
}

INSTANTIATE_TEST_SUITE_P(Models, DivergenceTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
