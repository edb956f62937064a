#include "engine/service.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "engine/answers.h"
#include "tiny_model.h"

namespace nybble {
namespace {

/// Reads a service's events as a server does.
class Client {
 public:
  explicit Client(Service& service) : service_(&service) {}

  /// Waits for one batch of events, and returns them.
  std::vector<Event> poll() {
    constexpr int kPatienceMs = 60'000;
    pollfd waiting{.fd = service_->descriptor(), .events = POLLIN};
    require(::poll(&waiting, 1, kPatienceMs) == 1, "no event came");
    std::vector<Event> events = service_->take_events();
    EXPECT_FALSE(events.empty());
    for (const Event& event : events) {
      EXPECT_EQ(answers_[event.id].finish, Finish::none) << "an event after the last";
      answers_[event.id].merge(event);
    }
    return events;
  }

  const Event& answer(int64_t id) {
    while (answers_[id].finish == Finish::none) {
      poll();
    }
    return answers_[id];
  }

 private:
  Service* service_;
  std::map<int64_t, Event> answers_;
};

/// Prompts often share a beginning. A high temperature makes even a random drafter right.
Request random_request(Random& random) {
  const auto chance = [&](int one_in) { return random.between(1, one_in) == 1; };
  Random stem(random.between(1, 2));
  Request request{.prompt = tiny::random_tokens(stem, random.between(1, 30)),
                  .max_tokens = random.between(1, 24),
                  .stop_tokens = tiny::random_tokens(random, 3)};
  request.prompt.resize(request.prompt.size() + random.between(0, 3), random.between(0, 5));
  request.sampling = {.temperature = std::array{0.0F, 1.0F, 50.0F}.at(random.between(0, 2)),
                      .top_p = chance(4) ? 0.9F : 1.0F,
                      .repetition_penalty = chance(4) ? 1.3F : 1.0F,
                      .seed = random.bits(),
                      .penalize_prompt = chance(2),
                      .frequency_penalty = chance(4) ? 2.0F : 0.0F};
  if (chance(4)) {
    request.sampling.logit_bias = {{request.stop_tokens.front(), 5.0F}};
    request.min_tokens = request.max_tokens / 2;
  }
  request.logprobs = {.top = chance(3) ? random.between(1, 4) : 0,
                      .chosen = tiny::random_tokens(random, chance(4) ? 2 : 0)};
  if (chance(4)) {
    request.logprobs.prompt_from = random.between(1, static_cast<int>(request.prompt.size()));
  }
  request.routed_experts = chance(20);
  return request;
}

/// Allows every third token, from one that depends on the token before.
std::vector<int32_t> mask_after(Token token) {
  std::vector<int32_t> mask(4);
  for (int allowed = token % 3; allowed < 128; allowed += 3) {
    mask[allowed / 32] |= static_cast<int32_t>(1U << (allowed % 32));
  }
  return mask;
}

class ServiceTest : public tiny::ModelTest {
 protected:
  void SetUp() override {
    tiny::ModelTest::SetUp();
    if (IsSkipped()) {
      return;
    }
    // GLM's tests need the prediction layer.
    tiny::write_model(folder() / "whole", GetParam().settings, drafts());
    quantize_checkpoint(folder() / "whole", folder() / "served", {});
    served_ = std::make_unique<Model>(folder() / "served", ModelOptions{GetParam().device});
  }

  static bool drafts() { return GetParam().name.starts_with("glm"); }
  const Model& served() const { return *served_; }

  std::filesystem::path path(int seed) const { return folder() / str("adapter-", seed); }

  /// The adapter at that seed's path, or for zero none.
  const Adapter* adapter(int seed) {
    if (seed > 0 && !adapters_.contains(seed)) {
      tiny::random_adapter(served(), seed).save(path(seed), "tiny");
      adapters_.emplace(seed, Adapter::load(served().adapter_base(), path(seed), false));
    }
    return seed > 0 ? &adapters_.at(seed) : nullptr;
  }

  /// Submits requests for the base and several adapters, and meanwhile aborts some, replaces
  /// adapters and flushes the cache. Every answer must be the one given alone.
  ServiceStats run_mixture(const EngineOptions& options, int names) {
    struct Sent {
      Request request;
      int adapter = 0;
      bool aborted = false;
      Event answer;
    };
    constexpr int kRequests = 60;
    const int seeds = names + 1;
    for (int seed = 1; seed <= seeds; ++seed) {
      adapter(seed);
    }
    Random random(options.batch_tokens);
    std::vector<Sent> sent;
    std::vector<int> loaded(names + 1);
    Service service(served(), options);
    Client client(service);
    const auto load = [&](int name, int seed) {
      service.load_adapter(str(name), path(seed));
      loaded[name] = seed;
    };
    for (int name = 1; name <= names; ++name) {
      load(name, name);
    }

    service.pause();  // so that the first half meet in one batch
    for (int id = 0; id < kRequests; ++id) {
      const int name = random.between(0, names);
      sent.push_back({random_request(random), loaded[name]});
      service.submit(sent.back().request, name > 0 ? std::optional(str(name)) : std::nullopt);
      if (id == kRequests / 2) {
        service.resume();
      }
      const int disturbance = random.between(0, 11);
      if (disturbance == 0) {
        load(random.between(1, names), random.between(1, seeds));
      } else if (disturbance == 1) {
        service.flush_cache();
      } else if (disturbance == 2 && id > kRequests / 2) {
        const int victim = random.between(id / 2, id);
        service.abort(victim);
        sent[victim].aborted = true;
      } else {
        service.check_cache();
      }
    }
    for (int id = 0; id < kRequests; ++id) {
      sent[id].answer = client.answer(id);
    }
    service.check_cache();
    service.close();

    for (const auto& [request, seed, aborted, answer] : sent) {
      const Completion expected = alone(served(), request, adapter(seed), options.fp8_cache);
      if (aborted && answer.finish == Finish::abort) {
        EXPECT_TRUE(std::ranges::mismatch(answer.tokens, expected.tokens).in1 ==
                    answer.tokens.end());
        continue;
      }
      EXPECT_EQ(answer.finish, expected.stopped ? Finish::stop : Finish::length) << answer.error;
      expect_same(answer, expected);
      expect_same(answer.prompt, expected.prompt);
      EXPECT_EQ(answer.routed_experts, expected.routed_experts);
    }
    const ServiceStats stats = service.stats();
    EXPECT_EQ(stats.running + stats.waiting + stats.used_tokens + stats.failed, 0);
    EXPECT_EQ(stats.requests, kRequests);
    EXPECT_GT(stats.cached_tokens, 0);
    return stats;
  }

 private:
  std::unique_ptr<Model> served_;
  std::map<int, Adapter> adapters_;
};

TEST_P(ServiceTest, EachAnswerIsTheOneGivenAlone) {
  run_mixture({.overlap = true, .padding = true}, 2);
  run_mixture({.batch_tokens = 64, .fp8_cache = true, .longest_prefix_first = true}, 2);
  EXPECT_GT(run_mixture({.batch_tokens = 13, .cache_tokens = 100, .overlap = true}, 2).preemptions,
            0);
}

TEST_P(ServiceTest, MoreAdaptersThanABatchHoldsTakeTurns) {
  run_mixture({.overlap = false}, Adapters::kMost + 2);
}

TEST_P(ServiceTest, DraftingChangesNoAnswerInAMixture) {
  if (!drafts()) {
    EXPECT_THROW(Service(served(), {.draft_steps = 3}), Error);
    return;
  }
  for (const EngineOptions& options :
       {EngineOptions{.draft_steps = 3, .overlap = true, .padding = true},
        EngineOptions{.batch_tokens = 9, .cache_tokens = 100, .draft_steps = 2, .overlap = true},
        EngineOptions{.batch_tokens = 40, .fp8_cache = true, .draft_steps = 1, .overlap = false}}) {
    const DraftCounts counts = run_mixture(options, 2).drafts;
    EXPECT_EQ(counts.drafted, counts.verifications * options.draft_steps);
    EXPECT_GT(counts.accepted, counts.drafted / 20);
    EXPECT_LT(counts.accepted, counts.drafted);
  }
}

TEST_P(ServiceTest, EveryDraftDepthGivesThePlainOutput) {
  Random random(2);
  std::vector<Request> requests;
  for (const float temperature : {0.0F, 1.0F, 50.0F}) {
    requests.push_back({.prompt = tiny::random_tokens(random, 5),
                        .max_tokens = 40,
                        .sampling = {.temperature = temperature}});
  }
  requests.push_back({.prompt = tiny::random_tokens(random, 390), .max_tokens = 40});
  const std::vector<Completion> plain = Engine(served()).generate(requests, adapter(1));
  for (int64_t steps = 1; steps <= 5 && drafts(); ++steps) {
    const auto drafted = Engine(served(), {.draft_steps = steps}).generate(requests, adapter(1));
    expect_same(drafted, plain);
    EXPECT_GT(drafted[2].drafts.accepted, 5);
  }
  EXPECT_EQ(plain.back().tokens.size(), 10);
}

TEST_P(ServiceTest, ThePrefixCacheGoesByAnAdaptersContentAndNotItsName) {
  Random random(1);
  Request request{.prompt = tiny::random_tokens(random, 21), .max_tokens = 4};
  const Completion first = alone(served(), request, adapter(1));
  const Completion second = alone(served(), request, adapter(2));
  Service service(served(), {});
  Client client(service);
  const auto expect = [&](const char* name, const Completion& expected, int64_t cached) {
    const Event& answer = client.answer(service.submit(request, name));
    expect_same(answer, expected);
    EXPECT_EQ(answer.cached_tokens, cached);
  };
  service.load_adapter("a", path(1));
  expect("a", first, 0);
  expect("a", first, 20);
  service.load_adapter("a", path(2));
  expect("a", second, 0);
  service.load_adapter("b", path(1));
  expect("b", first, 20);
  EXPECT_THROW(service.load_adapter("b", folder() / "nowhere"), Error);
  request.cache_key = "private";
  expect("b", first, 0);
  expect("b", first, 20);
  service.flush_cache();
  expect("b", first, 0);
}

/// Every matrix as the device's products read it, and every vector.
std::vector<std::vector<float>> values_on_device(const Model& model) {
  Backend& backend = model.backend();
  const std::shared_ptr<const TensorTable> table = model.adapter_base().table;
  std::vector<std::vector<float>> values;
  for (size_t index = 0; index < table->blocks.size(); ++index) {
    const auto block = model.weights().block(index);
    for (const auto& [name, matrix] : block->matrices) {
      const auto [rows, cols] = matrix.weight->shape();
      const int64_t count = matrix.weight->matrices();
      std::vector<float> identities(count * cols * cols);
      std::vector<int32_t> offsets(count + 1);
      for (int64_t row = 0; row < count * cols; ++row) {
        identities[row * cols + row % cols] = 1;
        offsets[row / cols + 1] = static_cast<int32_t>(row + 1);
      }
      const Tensor x = backend.empty(model.context().activations, {count * cols, cols});
      const Tensor y = backend.empty(DType::f32, {count * cols, rows});
      backend.convert(backend.upload(identities).with_cols(cols), x);
      backend.matmul(x, *matrix.weight,
                     {.expert_offsets = count > 1 ? backend.upload(offsets) : Tensor()}, y);
      values.push_back(backend.download<float>(y));
    }
    for (const auto& [name, vector] : block->vectors) {
      values.push_back(backend.download<float>(vector));
    }
  }
  return values;
}

TEST_P(ServiceTest, TenZeroAdaptersChangeNeitherTheWeightsNorTheAnswer) {
  const Request request{.prompt = {1, 2, 3, 4, 5, 6}, .max_tokens = 4};
  const Completion expected = alone(served(), request);
  const auto before = values_on_device(served());
  const auto zero = [&](uint64_t version) { return folder() / str("zero-", version); };
  for (uint64_t version = 0; version < 10; ++version) {
    Adapter::create(served().adapter_base(), {.rank = 2, .seed = version}).save(zero(version), "");
  }
  Service service(served(), {});
  Client client(service);
  for (uint64_t version = 0; version < 10; ++version) {
    service.load_adapter("policy", zero(version));
    const Event& answer = client.answer(service.submit(request, "policy"));
    expect_same(answer, expected);
    EXPECT_EQ(answer.cached_tokens, 0);
  }
  service.close();
  EXPECT_TRUE(values_on_device(served()) == before);
}

TEST_P(ServiceTest, AnUnloadedAdapterServesItsRequestsAndIsThenFreed) {
  const Request request{.prompt = {1, 2}, .max_tokens = 12};
  const Completion expected = alone(served(), request, adapter(1));
  Service service(served(), {});
  Client client(service);
  const int64_t before = served().backend().arena().live_bytes();
  service.load_adapter("a", path(1));
  service.pause();
  const int64_t id = service.submit(request, "a");
  service.unload_adapter("a");
  EXPECT_THROW(service.submit(request, "a"), Error);
  EXPECT_EQ(service.stats().waiting, 1);
  EXPECT_EQ(service.stats().steps, 0);
  service.resume();
  expect_same(client.answer(id), expected);
  service.pause();
  EXPECT_EQ(served().backend().arena().live_bytes(), before);
}

TEST_P(ServiceTest, StepsGoOnWhileALargeAdapterLoads) {
  Adapter::create(served().adapter_base(), {.rank = 1024}).save(folder() / "large", "tiny");
  const Request request{.prompt = {1, 2}, .max_tokens = 1};
  const Completion expected = alone(served(), request);
  Service service(served(), {});
  Client client(service);
  const Arena& arena = served().backend().arena();
  const int64_t loading = arena.live_bytes() + (1 << 20);
  bool answered_meanwhile = false;
  // A busy host may keep this thread waiting through a whole load.
  for (int tries = 0; tries < 50 && !answered_meanwhile; ++tries) {
    auto load =
        std::async(std::launch::async, [&] { service.load_adapter("large", folder() / "large"); });
    while (load.wait_for(std::chrono::microseconds(100)) != std::future_status::ready) {
      if (arena.live_bytes() > loading) {
        expect_same(client.answer(service.submit(request)), expected);
        answered_meanwhile = answered_meanwhile || service.adapters().empty();
      }
    }
    load.get();
    service.unload_adapter("large");
  }
  EXPECT_TRUE(answered_meanwhile);
}

TEST_P(ServiceTest, ADamagedAdapterFailsOnlyItsOwnRequests) {
  Adapter damaged = tiny::random_adapter(served(), 1);
  for (const Parameter& parameter : damaged.parameters().all()) {
    for (const std::string& name : parameter.names) {
      const std::vector<float> huge(parameter.part(parameter.value, 0).size(), 1e30F);
      damaged.parameters().write(served().backend(), name, huge);
    }
  }
  damaged.save(folder() / "damaged", "tiny");
  const Request request{.prompt = {1, 2, 3, 4, 5}, .max_tokens = 9, .logprobs = {2, {}, 1}};
  const Completion expected = alone(served(), request);
  Service service(served(), {.overlap = true});
  Client client(service);
  service.load_adapter("damaged", folder() / "damaged");
  service.pause();
  const int64_t bad = service.submit(request, "damaged");
  const int64_t good = service.submit(request);
  service.resume();
  EXPECT_EQ(client.answer(bad).finish, Finish::error);
  EXPECT_NE(client.answer(bad).error.find("not finite"), std::string::npos);
  expect_same(client.answer(good), expected);
  service.check_cache();
}

TEST_P(ServiceTest, AConstrainedRequestWaitsForEachMaskWhileOthersGoOn) {
  const Request free{.prompt = {1, 2, 3}, .max_tokens = 12};
  const Completion expected = alone(served(), free);
  Request constrained = free;
  constrained.constrained = true;
  std::vector<std::vector<Token>> answers;
  for (const EngineOptions& options :
       {EngineOptions{.overlap = false}, EngineOptions{.overlap = true},
        EngineOptions{.draft_steps = drafts() ? 2 : 0}}) {
    Service service(served(), options);
    Client client(service);
    const int64_t id = service.submit(constrained);
    EXPECT_THROW(service.allow(id, std::vector{0, 0, 0, 1 << 20}), Error);
    Token last = 0;
    for (int64_t count = 0; count < constrained.max_tokens; ++count) {
      if (count < 2) {
        expect_same(client.answer(service.submit(free)), expected);
      }
      service.allow(id, mask_after(last));
      const std::vector<Token> tokens = client.poll().at(0).tokens;
      ASSERT_EQ(tokens.size(), 1);
      EXPECT_EQ(tokens.front() % 3, last % 3);
      last = tokens.front() + 1;
    }
    answers.push_back(client.answer(id).tokens);
    EXPECT_EQ(answers.back(), answers.front());
  }
}

TEST_P(ServiceTest, ClosingDrainsOrAborts) {
  const Request request{.prompt = {1}, .max_tokens = 1000};
  Request waits = request;
  waits.constrained = true;
  Service service(served(), {.cache_tokens = 32});
  Client client(service);
  EXPECT_EQ(service.context_length(), 32);
  EXPECT_THROW(service.submit({.prompt = std::vector<Token>(32), .max_tokens = 1}), Error);
  service.pause();
  const int64_t drained = service.submit(request);
  const int64_t stuck = service.submit(waits);
  std::thread closer([&] { service.close(); });
  EXPECT_EQ(client.answer(drained).tokens.size(), 31);
  EXPECT_THROW(service.submit(request), Error);
  service.close(false);
  closer.join();
  EXPECT_EQ(client.answer(stuck).finish, Finish::abort);
  EXPECT_THROW(service.flush_cache(), Error);
}

/// Weights that fail, or stall, when they are told to.
class FaultyWeights final : public WeightStore {
 public:
  explicit FaultyWeights(const AdapterBase& base)
      : weights_(load_resident(*base.backend, *base.checkpoint, *base.table, nullptr)) {}

  std::shared_ptr<const Block> block(size_t index) const override {
    stalls.wait(true);
    require(index != 1 || --passes >= 0 || --failures < 0, "out of memory");
    return weights_->block(index);
  }
  int64_t bytes() const override { return weights_->bytes(); }

  mutable std::atomic<int> passes = 0;  ///< before the failures
  mutable std::atomic<int> failures = 0;
  std::atomic<bool> stalls = false;

 private:
  std::unique_ptr<WeightStore> weights_;
};

TEST_P(ServiceTest, AStuckStepShowsAndAFailingOneCostsOnlyItsLargestRequest) {
  const AdapterBase base = served().adapter_base();
  auto owned = std::make_unique<FaultyWeights>(base);
  FaultyWeights& weights = *owned;
  const Model faulty(served().config(), base.backend, base.activations, std::move(owned));
  const Request small{.prompt = std::vector<Token>(5, 3), .max_tokens = 6};
  const Request large{.prompt = std::vector<Token>(20, 3), .max_tokens = 6, .logprobs = {0, {}, 1}};
  const std::vector<Completion> expected{alone(faulty, small), alone(faulty, large)};

  const auto submit_both = [&](Service& service, int passes, int failures) {
    service.pause();
    weights.passes = passes;
    weights.failures = failures;
    const std::array ids{service.submit(small), service.submit(large)};
    service.resume();
    return ids;
  };
  for (const int passes : {0, 1, 2}) {
    Service service(faulty, {.overlap = true});
    Client client(service);
    const auto [first, second] = submit_both(service, passes, 1);
    expect_same(client.answer(first), expected[0]);
    expect_same(client.answer(second), expected[1]);
    expect_same(client.answer(second).prompt, expected[1].prompt);
    EXPECT_LT(weights.failures, 1);
  }

  Service service(faulty, {});
  Client client(service);
  weights.stalls = true;
  const auto [first, second] = submit_both(service, 0, 2);
  for (int tries = 0; tries < 10'000 && service.stats().step_seconds < 0.01; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_GE(service.stats().step_seconds, 0.01);
  weights.stalls = false;
  weights.stalls.notify_all();
  expect_same(client.answer(first), expected[0]);
  EXPECT_EQ(client.answer(second).error, "out of memory");
  service.check_cache();
}

INSTANTIATE_TEST_SUITE_P(Models, ServiceTest, testing::ValuesIn(tiny::all_cases()),
                         tiny::case_name);

}  // namespace
}  // namespace nybble
