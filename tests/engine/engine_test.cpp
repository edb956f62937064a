#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "engine/answers.h"
#include "engine/sampler.h"
#include "nn/observer.h"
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
  std::vector<Completion> expected;
  expected.reserve(requests.size());
  for (const Request& request : requests) {
    expected.push_back(alone(model(), request));
  }
  for (const EngineOptions& options :
       {EngineOptions{}, EngineOptions{.batch_tokens = 11}, EngineOptions{.cache_tokens = 172},
        EngineOptions{.cache_tokens = 172, .overlap = true}}) {
    Engine engine(model(), options);
    expect_same(engine.generate(requests, nullptr), expected);
    expect_same(engine.generate(requests, nullptr), expected);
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
  const auto interrupt = [](int64_t, Token) -> bool { fail("interrupted"); };
  EXPECT_THROW(engine.generate(requests, nullptr, interrupt), Error);
  const std::vector<Completion> again = engine.generate(requests, nullptr);
  expect_same(again, Engine(model()).generate(requests, nullptr));
  EXPECT_EQ(again[8].cached_tokens, 28);
}

TEST_P(EngineTest, TheCallerCanEndOneRequest) {
  const std::vector<Request> requests = mixed_requests();
  std::vector<Completion> expected = Engine(model()).generate(requests, nullptr);
  expected[2].tokens.resize(3);
  expected[2].logprobs.resize(3);
  for (const bool overlap : {false, true}) {
    int seen = 0;
    const auto end = [&](int64_t request, Token) { return request == 2 && ++seen == 3; };
    expect_same(Engine(model(), {.overlap = overlap}).generate(requests, nullptr, end), expected);
  }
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

std::vector<Token> all_tokens() {
  std::vector<Token> tokens(tiny::kVocabulary);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

TEST_P(EngineTest, PenaltiesBiasAndMinTokensFollowTheirFormulas) {
  const Request request{.prompt = {4, 5, 6},
                        .max_tokens = 60,
                        .stop_tokens = {9},
                        .sampling = {.temperature = 0,
                                     .frequency_penalty = 0.25F,
                                     .presence_penalty = 0.5F,
                                     .logit_bias = {{4, 4.0F}, {7, 3.0F}, {9, 100.0F}}},
                        .min_tokens = 50,
                        .logprobs = {.chosen = all_tokens()}};
  const Completion completion =
      Engine(model(), {.overlap = true}).generate({&request, 1}, nullptr).front();
  ASSERT_EQ(completion.tokens.size(), 51);
  EXPECT_TRUE(completion.stopped);
  std::map<Token, float> counts;
  for (size_t index = 0; index < 50; ++index) {
    std::vector<float> values = completion.chosen[index];
    values[4] += 4;
    values[7] += 3;
    values[9] = -INFINITY;
    for (const auto& [token, count] : counts) {
      values[token] -= 0.25F * count + 0.5F;
    }
    EXPECT_NEAR(values[completion.tokens[index]], std::ranges::max(values), 1e-5) << index;
    ++counts[completion.tokens[index]];
  }
  EXPECT_GT(counts[4], 1);
}

TEST_P(EngineTest, TheRepetitionPenaltyCanLeaveThePromptOut) {
  Request request{.prompt = all_tokens(), .max_tokens = 20, .sampling = {.temperature = 0}};
  const Completion plain = alone(model(), request);
  request.sampling.repetition_penalty = 1e4;
  request.sampling.penalize_prompt = false;
  std::vector<Token> tokens = alone(model(), request).tokens;
  EXPECT_EQ(tokens.front(), plain.tokens.front());
  std::ranges::sort(tokens);
  EXPECT_EQ(std::ranges::adjacent_find(tokens), tokens.end());
}

TEST_P(EngineTest, DraftsCountForPenaltiesAndAMaskOutranksABan) {
  Backend& backend = model().backend();
  const std::vector<float> row{4, 3.5F, 3, -1};
  const SamplingOptions repeating{.temperature = 0, .repetition_penalty = 2};
  const SamplingOptions frequent{.temperature = 0, .frequency_penalty = 0.4F};
  const TokenCounts once{{0, 1}};
  const std::vector<Token> first{0};
  const std::vector<Token> second{1, 1};
  const std::vector<int32_t> only_first{0b0001};
  const std::vector<int32_t> ends{0b1001};
  const std::vector<Draw> draws{
      {&repeating, 0, &once},          {&repeating, 0, &once, second},
      {&frequent, 0, &once},           {&frequent, 0, &once, first},
      {.banned = first, .mask = ends}, {.banned = first, .mask = only_first}};
  std::vector<float> logits;
  for (size_t count = 0; count < draws.size(); ++count) {
    logits.insert(logits.end(), row.begin(), row.end());
  }
  const Tensor tokens = backend.empty(DType::i32, {1, std::ssize(draws)});
  draw_tokens(backend, backend.upload(logits).with_cols(4), draws, tokens);
  EXPECT_EQ(backend.download<int32_t>(tokens), (std::vector{1, 2, 0, 1, 3, 0}));
}

TEST_P(EngineTest, PromptLogprobsHaveTheScorersBitsWhateverIsCached) {
  const Adapter adapter = tiny::random_adapter(model(), 1);
  Random random(5);
  Request request{.prompt = tiny::random_tokens(random, 45),
                  .sampling = {.temperature = 0.5F},
                  .logprobs = {.top = 3, .chosen = all_tokens()}};
  Engine engine(model(), {.batch_tokens = 7});
  for (const int64_t from : {1, 1, 22, 44, 45}) {
    request.logprobs.prompt_from = from;
    const Completion completion = engine.generate({&request, 1}, &adapter).front();
    const Scored& prompt = completion.prompt;
    const Example example = Example::from(request.prompt, from);
    EXPECT_TRUE(completion.tokens.empty());
    EXPECT_EQ(completion.cached_tokens, (from - 1) / 4 * 4);
    ASSERT_EQ(prompt.tokens, std::vector(request.prompt.begin() + from, request.prompt.end()));
    EXPECT_EQ(prompt.logprobs, score(model(), {&example, 1}, {&adapter}).front());
    for (size_t index = 0; index < prompt.tokens.size(); ++index) {
      std::vector<float> all = prompt.chosen[index];
      EXPECT_EQ(all[prompt.tokens[index]], prompt.logprobs[index]);
      for (const auto& [token, logprob] : prompt.top[index]) {
        EXPECT_EQ(logprob, std::ranges::max(all));
        EXPECT_EQ(logprob, std::exchange(all[token], -INFINITY));
      }
    }
  }
}

TEST_P(EngineTest, RoutedExpertsAreThoseOfOneWholePass) {
  struct Routes : Observer {
    void experts(const Context& ctx, size_t, const Routing& routing, const Tensor&) override {
      layers.push_back(ctx.backend->download<int32_t>(routing.experts));
    }
    std::vector<std::vector<int32_t>> layers;
  } routes;
  const Request request{.prompt = {1, 2, 3, 4, 5, 6}, .max_tokens = 7, .routed_experts = true};
  const Completion completion =
      Engine(model(), {.batch_tokens = 4, .overlap = true}).generate({&request, 1}, nullptr)[0];

  std::vector<Token> tokens = as_example(request, completion).tokens;
  tokens.pop_back();
  std::vector<int32_t> rows(tokens.size());
  std::iota(rows.begin(), rows.end(), 0);
  const Segment segment{tokens};
  Context ctx = model().context();
  ctx.observer = &routes;
  model().forward(ctx, pack_batch(*ctx.backend, {&segment, 1}, rows, nullptr), nullptr);
  std::vector<int32_t> expected;
  for (const int32_t row : rows) {
    for (const std::vector<int32_t>& layer : routes.layers) {
      expected.insert(expected.end(), {layer[2 * row], layer[2 * row + 1]});
    }
  }
  EXPECT_EQ(completion.routed_experts, expected);
}

/// Kernels and replayed steps change their plans at powers of two.
TEST_P(EngineTest, DecodingPast4096TokensEqualsAFreshPrefill) {
  ModelConfig config = model().config();
  config.max_positions = 8192;
  const AdapterBase base = model().adapter_base();
  const Model longer(config, base.backend, base.activations,
                     load_resident(*base.backend, *base.checkpoint, *base.table, nullptr));
  Random random(8);
  const Request request{.prompt = tiny::random_tokens(random, 4090), .max_tokens = 11};
  const Completion completion = Engine(longer).generate({&request, 1}, nullptr).front();
  const Example example = as_example(request, completion);
  EXPECT_EQ(score(longer, {&example, 1}, {}).front(), completion.logprobs);
}

TEST_P(EngineTest, RefusesBadRequests) {
  Engine engine(model(), {.cache_tokens = 64});
  for (const Request& request : std::vector<Request>{
           {.prompt = {}, .max_tokens = 1},
           {.prompt = {tiny::kVocabulary}, .max_tokens = 1},
           {.prompt = {-1}, .max_tokens = 1},
           {.prompt = {1}, .max_tokens = 0},
           {.prompt = {1}, .max_tokens = 100},
           {.prompt = {1}, .max_tokens = 1, .sampling = {.temperature = -1}},
           {.prompt = {1}, .max_tokens = 1, .sampling = {.top_p = 0}},
           {.prompt = {1}, .max_tokens = 1, .stop_tokens = {tiny::kVocabulary}},
           {.prompt = {1}, .max_tokens = 1, .sampling = {.presence_penalty = NAN}},
           {.prompt = {1}, .max_tokens = 1, .sampling = {.logit_bias = {{-1, 1.0F}}}},
           {.prompt = {1}, .max_tokens = 1, .sampling = {.logit_bias = {{1, INFINITY}}}},
           {.prompt = {1}, .max_tokens = 1, .min_tokens = 2},
           {.prompt = {1}, .max_tokens = 1, .stop_tokens = all_tokens(), .min_tokens = 1},
           {.prompt = {1}, .max_tokens = 1, .logprobs = {.top = 1000}},
           {.prompt = {1}, .max_tokens = 1, .logprobs = {.chosen = {-1}}},
           {.prompt = {1}, .max_tokens = 1, .logprobs = {.prompt_from = 2}},
           {.prompt = {1}, .max_tokens = 1, .constrained = true}}) {
    EXPECT_THROW(engine.generate({&request, 1}, nullptr), Error);
  }
}

INSTANTIATE_TEST_SUITE_P(Models, EngineTest, testing::ValuesIn(tiny::all_cases()), tiny::case_name);

}  // namespace
}  // namespace nybble
