// Whole steps, through the engine and the trainer, by the host's clock.

#include <algorithm>
#include <cmath>

#include "bench/costs.h"
#include "bench/parts.h"
#include "core/random.h"
#include "train/grpo.h"
#include "train/sft.h"

namespace nybble::bench {
namespace {

constexpr float kLearningRate = 1e-4F;
constexpr int64_t kPrefillChunk = 8192;

/// A case's model and adapter, on the device.
class Subject {
 public:
  Subject(const Rig& rig, const Case& work)
      : slice(work.depth, work.also, rig.miniature), rig_(&rig), work_(&work) {
    rig.require_room(slice.bytes());
    model = random_model(slice, rig.backend, rig.activations, rig.data, rig.seed);
    if (work.rank > 0) {
      const AdapterOptions options{.rank = work.rank,
                                   .alpha = static_cast<float>(work.rank),
                                   .targets = work.targets,
                                   .seed = rig.seed};
      adapter = std::make_unique<Adapter>(random_adapter(*model, rig.data, options));
    }
  }

  Trainer trainer() const {
    require(adapter != nullptr, "training needs an adapter of a positive rank");
    return {*model, adapter.get()};
  }

  /// Sampled at temperature 1. No two share a prompt, so the prefix cache is no help.
  std::vector<Request> requests(int64_t count, int64_t length, int64_t max_tokens) {
    std::vector<Request> made;
    for (int64_t index = 0; index < count; ++index) {
      const uint64_t seed = random_bits(rig_->seed, prompts_made_++);
      made.push_back({.prompt = random_tokens(slice.config, seed, length),
                      .max_tokens = max_tokens,
                      .sampling = {.seed = seed}});
    }
    return made;
  }

  void reset_peak() const {
    rig_->backend->arena().trim();
    rig_->backend->arena().reset_peak();
  }

  /// What was run, the figures that every step has, and `more`.
  Row row(int64_t tokens, Timing timing, double floor, const Row& more) const {
    std::string also;
    for (const std::string& name : work_->also) {
      also += also.empty() ? name : str(",", name);
    }
    Row figures{{"layers", work_->depth.layers},
                {"dense_layers", work_->depth.dense_layers},
                {"also", also},
                {"rank", work_->rank},
                {"tokens", tokens},
                {"step_ms", 1e3 * timing.seconds},
                {"floor_ms", 1e3 * floor},
                {"of_floor", floor / timing.seconds},
                {"peak_gb", static_cast<double>(rig_->backend->arena().peak_bytes()) / 1e9},
                {"steps", timing.calls}};
    figures.insert(figures.end(), more.begin(), more.end());
    return figures;
  }

  Slice slice;
  std::unique_ptr<Model> model;
  std::unique_ptr<Adapter> adapter;

 private:
  const Rig* rig_;
  const Case* work_;
  uint64_t prompts_made_ = 0;
};

bool scores_alike(const Subject& subject, const Request& request, const Completion& completion) {
  std::vector<Token> tokens = request.prompt;
  tokens.insert(tokens.end(), completion.tokens.begin(), completion.tokens.end());
  const Example example = Example::from(tokens, std::ssize(request.prompt));
  return score(*subject.model, {&example, 1}, {.adapter = subject.adapter.get()}).front() ==
         completion.logprobs;
}

}  // namespace

/// A step is the time between two tokens of the last request, while all of the others run too.
void time_decode(const Rig& rig, const Case& work, const Report& report) {
  constexpr int64_t kWarmSteps = 6;
  constexpr int64_t kTimedSteps = 24;
  constexpr int64_t kLastSteps = 2;  // an engine that works ahead ends quickly
  Subject subject(rig, work);
  for (const int64_t batch : work.tokens) {
    subject.reset_peak();
    // The first requests start early, if the prompts take several steps, so they must run longer.
    const int64_t chunk = std::max(kPrefillChunk, 2 * batch);
    const int64_t lead = ceil_div(batch * work.context, chunk - batch);
    const auto requests =
        subject.requests(batch, work.context, lead + kWarmSteps + kTimedSteps + kLastSteps);

    std::vector<double> moments;
    const auto on_token = [&](int64_t request, Token) {
      if (request != batch - 1) {
        return;
      }
      moments.push_back(now());
      const int64_t step = std::ssize(moments) - 1 - kWarmSteps;
      if (step == 0 || step == kTimedSteps) {
        set_profiling(*rig.backend, step == 0);
      }
    };
    const std::vector<Completion> completions =
        Engine(*subject.model, {.batch_tokens = chunk, .max_running = batch})
            .generate(requests, subject.adapter.get(), on_token);

    std::vector<double> steps;
    for (int64_t step = kWarmSteps; step < kWarmSteps + kTimedSteps; ++step) {
      steps.push_back(moments.at(step + 1) - moments.at(step));
    }
    const Pass pass{
        .sequences = batch, .cached = work.context + kWarmSteps + kTimedSteps / 2, .tokens = 1};
    const double floor = rig.floor(forward_cost(subject.slice, subject.adapter.get(), pass));
    Row row = subject.row(batch, {median(steps), kTimedSteps}, floor, {{"context", work.context}});
    row.push_back({"correct", scores_alike(subject, requests.back(), completions.back())});
    report(row);
  }
}

/// From a prompt to its first token. The check, and the warm-up, is the same in other chunks.
void time_prefill(const Rig& rig, const Case& work, const Report& report) {
  Subject subject(rig, work);
  const Adapter* adapter = subject.adapter.get();
  for (const int64_t tokens : work.tokens) {
    const int64_t chunk = std::min(tokens, kPrefillChunk);
    const std::vector<Request> checked = subject.requests(1, tokens, 1);
    subject.reset_peak();
    const Completion expected = Engine(*subject.model, {.batch_tokens = chunk - chunk / 32})
                                    .generate(checked, adapter)
                                    .front();

    Engine engine(*subject.model, {.batch_tokens = chunk});
    std::vector<Completion> found;
    const Timing timing = rig.time(1, [&](int64_t) {
      const auto requests = found.empty() ? checked : subject.requests(1, tokens, 1);
      found.push_back(engine.generate(requests, adapter).front());
    });
    const double floor = rig.floor(forward_cost(subject.slice, adapter, {.tokens = tokens}));
    report(
        subject.row(tokens, timing, floor, {{"correct", found[0].logprobs == expected.logprobs}}));
  }
}

/// AdamW steps on one sequence, whose loss they must lower.
void time_training(const Rig& rig, const Case& work, const Report& report) {
  Subject subject(rig, work);
  Trainer trainer = subject.trainer();
  for (const int64_t tokens : work.tokens) {
    subject.reset_peak();
    const Example example = Example::from(subject.requests(1, tokens + 1, 1).front().prompt, 1);
    const auto step = [&] { return sft_step(trainer, {&example, 1}, kLearningRate).loss; };
    const double first_loss = step();
    double loss = 0;
    const Timing timing = rig.time(1, [&](int64_t) { loss = step(); });
    const Pass pass{.tokens = tokens, .outputs = tokens};
    const double floor = rig.floor(training_cost(subject.slice, *subject.adapter, pass));
    report(subject.row(tokens, timing, floor, {{"correct", loss < first_loss}}));
  }
}

/// Rollouts in groups that share a prompt, and a GRPO step on them with random rewards.
void time_rl(const Rig& rig, const Case& work, const Report& report) {
  constexpr int64_t kGroup = 8;
  constexpr int64_t kReply = 32;
  Subject subject(rig, work);
  Trainer trainer = subject.trainer();
  Random rewards(rig.seed);
  for (const int64_t episodes : work.tokens) {
    require(episodes % kGroup != 1, "GRPO cannot use ", episodes, " episodes: in groups of ",
            kGroup, " they leave one alone");
    subject.reset_peak();
    Engine engine(*subject.model, {.max_running = episodes});
    std::vector<double> rollout_seconds;
    double gap = 0;
    const auto step = [&](int64_t) {
      std::vector<Request> requests = subject.requests(episodes, work.context, kReply);
      for (int64_t index = 0; index < episodes; ++index) {
        requests[index].prompt = requests[index - index % kGroup].prompt;
      }
      const double start = now();
      const std::vector<Completion> completions = engine.generate(requests, subject.adapter.get());
      rollout_seconds.push_back(now() - start);

      std::vector<Group> groups(ceil_div(episodes, kGroup));
      for (int64_t index = 0; index < episodes; ++index) {
        const Turn turn{requests[index].prompt, completions[index]};
        groups[index / kGroup].push_back({{turn}, rewards.uniform()});
      }
      gap = std::max(gap, grpo_step(trainer, groups, kLearningRate, {}).logprob_gap);
    };
    step(0);
    rollout_seconds.clear();
    const Timing timing = rig.time(1, step);

    const Slice& slice = subject.slice;
    const Adapter* adapter = subject.adapter.get();
    const Pass prompts{.sequences = ceil_div(episodes, kGroup), .tokens = work.context};
    const Pass reply{.sequences = episodes, .cached = work.context + kReply / 2, .tokens = 1};
    const Pass whole{.sequences = episodes, .tokens = work.context + kReply - 1, .outputs = kReply};
    const double floor = rig.floor(forward_cost(slice, adapter, prompts)) +
                         (kReply - 1) * rig.floor(forward_cost(slice, adapter, reply)) +
                         rig.floor(training_cost(slice, *adapter, whole));
    report(subject.row(episodes, timing, floor,
                       {{"context", work.context},
                        {"rollout_ms", 1e3 * median(rollout_seconds)},
                        {"logprob_gap", gap},
                        {"correct", gap == 0}}));
  }
}

}  // namespace nybble::bench
