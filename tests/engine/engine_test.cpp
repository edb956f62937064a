#include "engine/engine.h"

#include <algorithm>
#include <cmath>

#include "engine/scoring.h"
#include "tiny_model.h"

namespace nybble {
namespace {

using EngineTest = tiny::ModelTest;

/// Prompts on both sides of index_topk, in pairs that share all of their tokens.
std::vector<Request> mixed_requests(float temperature = 1) {
  Random random(3);
  std::vector<Request> requests;
  for (const int length : {1, 7, 8, 9, 30, 150}) {
    const std::vector<Token> prompt = tiny::random_tokens(random, length);
    for (const float top_p : {1.0F, 0.8F}) {
      requests.push_back(
          {.prompt = prompt,
           .max_tokens = random.between(5, 20),
           .sampling = {.temperature = temperature, .top_p = top_p, .seed = random.bits()}});
    }
  }
  return requests;
}

Example as_example(const Request& request, const Completion& completion) {
  std::vector<Token> tokens = request.prompt;
  tokens.insert(tokens.end(), completion.tokens.begin(), completion.tokens.end());
  return Example::from(tokens, std::ssize(request.prompt));
}

void expect_same(const std::vector<Completion>& actual, const std::vector<Completion>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t index = 0; index < actual.size(); ++index) {
    EXPECT_EQ(actual[index].tokens, expected[index].tokens) << "request " << index;
    EXPECT_EQ(actual[index].logprobs, expected[index].logprobs) << "request " << index;
  }
}

TEST_P(EngineTest, TheSamplerAndTheScorerGiveTheSameBits) {
  const Adapter adapter = tiny::random_adapter(model(), 1);
  const std::vector<Request> requests = mixed_requests(0.6F);
  const std::vector<Completion> completions = Engine(model()).generate(requests, &adapter);
  std::vector<Example> examples;
  for (size_t index = 0; index < requests.size(); ++index) {
    ASSERT_EQ(std::ssize(completions[index].tokens), requests[index].max_tokens);
    examples.push_back(as_example(requests[index], completions[index]));
  }
  for (const int64_t batch_tokens : {1, 4096}) {
    const auto logprobs = score(model(), examples, {&adapter, 0.6F, batch_tokens});
    for (size_t index = 0; index < requests.size(); ++index) {
      EXPECT_EQ(logprobs[index], completions[index].logprobs) << "request " << index;
    }
  }
}

TEST_P(EngineTest, BatchingChunkingCachingAndPreemptionChangeNothing) {
  const std::vector<Request> requests = mixed_requests();
  std::vector<Completion> alone;
  alone.reserve(requests.size());
  for (const Request& request : requests) {
    alone.push_back(Engine(model()).generate({&request, 1}, nullptr).front());
  }
  for (const EngineOptions& options :
       {EngineOptions{}, EngineOptions{.batch_tokens = 11}, EngineOptions{.cache_tokens = 172}}) {
    Engine engine(model(), options);
    expect_same(engine.generate(requests, nullptr), alone);
    expect_same(engine.generate(requests, nullptr), alone);
  }
}

TEST_P(EngineTest, ThePrefixCacheForgetsAnotherAdapter) {
  const std::vector<Request> requests = mixed_requests();
  Engine engine(model());
  std::vector<float> previous = engine.generate(requests, nullptr).back().logprobs;
  for (const uint64_t seed : {1, 2}) {
    const Adapter adapter = tiny::random_adapter(model(), seed);
    const std::vector<Completion> warm = engine.generate(requests, &adapter);
    expect_same(warm, Engine(model()).generate(requests, &adapter));
    EXPECT_NE(warm.back().logprobs, previous);
    previous = warm.back().logprobs;
  }
}

TEST_P(EngineTest, ReplayedStepsGiveThePlainStepsBits) {
  DeviceOptions serial = GetParam().device;
  serial.cuda.launches = CudaLaunches::serial;
  const Model plain(folder() / "model", {serial});
  // Long enough to outgrow a step's room for keys, and ending one by one.
  std::vector<Request> requests = mixed_requests();
  for (size_t index = 0; index < requests.size(); ++index) {
    requests[index].max_tokens = 80 + 6 * static_cast<int64_t>(index);
  }
  Adapter adapter = tiny::random_adapter(model(), 1);
  Adapter same = tiny::random_adapter(plain, 1);
  Engine engine(model());
  expect_same(engine.generate(requests, &adapter), Engine(plain).generate(requests, &same));

  const std::string name = "lm_head.lora_B.weight";
  const std::vector<float> zeros(same.parameters().read(plain.backend(), name).size());
  adapter.parameters().write(model().backend(), name, zeros);
  same.parameters().write(plain.backend(), name, zeros);
  const std::vector<Completion> expected = Engine(plain).generate(requests, &same);
  expect_same(engine.generate(requests, &adapter), expected);

  const Adapter moved = std::move(adapter);
  model().backend().arena().trim();
  expect_same(engine.generate(requests, &moved), expected);
}

TEST_P(EngineTest, AnAbandonedCallLeavesTheEngineUsable) {
  const std::vector<Request> requests = mixed_requests();
  Engine engine(model());
  EXPECT_THROW(engine.generate(requests, nullptr, [](int64_t, Token) { fail("interrupted"); }),
               Error);
  expect_same(engine.generate(requests, nullptr), Engine(model()).generate(requests, nullptr));
}

TEST_P(EngineTest, StopsAtAStopTokenOrAtTheEndOfTheContext) {
  Engine engine(model());
  Request request{.prompt = std::vector<Token>(390, 5), .max_tokens = INT64_MAX};
  const Completion full = engine.generate({&request, 1}, nullptr).front();
  EXPECT_EQ(full.tokens.size(), 10);
  EXPECT_FALSE(full.stopped);

  request.stop_tokens = {full.tokens[3]};
  const Completion cut = engine.generate({&request, 1}, nullptr).front();
  EXPECT_TRUE(cut.stopped);
  EXPECT_EQ(cut.tokens,
            std::vector(full.tokens.begin(), std::ranges::find(full.tokens, full.tokens[3]) + 1));
}

TEST_P(EngineTest, DrawsFollowTheModelsDistribution) {
  constexpr int kDraws = 4000;
  std::vector<Request> requests(kDraws, {.prompt = {1, 2, 3}, .max_tokens = 1});
  for (int seed = 0; seed < kDraws; ++seed) {
    requests[seed].sampling.seed = seed;
  }
  std::vector<double> counts(tiny::kVocabulary);
  std::vector<double> expected(tiny::kVocabulary);
  for (const Completion& completion : Engine(model()).generate(requests, nullptr)) {
    ++counts[completion.tokens[0]];
    expected[completion.tokens[0]] = kDraws * std::exp(completion.logprobs[0]);
  }
  for (int token = 0; token < tiny::kVocabulary; ++token) {
    EXPECT_NEAR(counts[token], expected[token], 4.5 * std::sqrt(expected[token] + 1));
  }
}

TEST_P(EngineTest, APenaltyChangesTheChoiceButNotTheLogprobs) {
  Request request{.prompt = {1}, .max_tokens = 30, .sampling = {.temperature = 0}};
  const Completion plain = Engine(model()).generate({&request, 1}, nullptr).front();
  request.prompt = plain.tokens;
  request.sampling.repetition_penalty = 1e4;
  const Completion penalized = Engine(model()).generate({&request, 1}, nullptr).front();
  const Example example = as_example(request, penalized);
  EXPECT_EQ(std::ranges::count(example.tokens, penalized.tokens.front()), 1);
  EXPECT_EQ(score(model(), {&example, 1}, {}).front(), penalized.logprobs);
}

TEST_P(EngineTest, RefusesBadRequests) {
  Engine engine(model(), {.cache_tokens = 64});
  for (const Request& request :
       std::vector<Request>{{.prompt = {}, .max_tokens = 1},
                            {.prompt = {tiny::kVocabulary}, .max_tokens = 1},
                            {.prompt = {-1}, .max_tokens = 1},
                            {.prompt = {1}, .max_tokens = 0},
                            {.prompt = {1}, .max_tokens = 100},
                            {.prompt = {1}, .max_tokens = 1, .sampling = {.temperature = -1}},
                            {.prompt = {1}, .max_tokens = 1, .sampling = {.top_p = 0}}}) {
    EXPECT_THROW(engine.generate({&request, 1}, nullptr), Error);
  }
}

INSTANTIATE_TEST_SUITE_P(Models, EngineTest, testing::ValuesIn(tiny::all_cases()), tiny::case_name);

}  // namespace
}  // namespace nybble
