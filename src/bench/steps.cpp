// Whole steps, through the engine and the trainer, by the host's clock.

#include <algorithm>
#include <cmath>

#include "bench/checks.h"
#include "bench/costs.h"
#include "bench/parts.h"
#include "core/random.h"
#include "engine/drafter.h"
#include "engine/engine.h"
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

constexpr int64_t kWarmSteps = 6;
constexpr int64_t kTimedSteps = 24;

int64_t decoding_chunk(int64_t batch) {
  return std::max(kPrefillChunk, 2 * batch);
}

std::vector<Request> decoding_requests(Subject& subject, int64_t batch, int64_t context) {
  constexpr int64_t kLastSteps = 2;  // an engine that works ahead ends quickly
  // The first requests start early, if the prompts take several steps, so they must run longer.
  const int64_t lead = ceil_div(batch * context, decoding_chunk(batch) - batch);
  return subject.requests(batch, context, lead + kWarmSteps + kTimedSteps + kLastSteps);
}

struct Decoded {
  std::vector<Completion> completions;
  Timing step;
};

/// A step is the time between two tokens of the last request, while all of the others run too.
Decoded decode(const Subject& subject, std::span<const Request> requests, EngineOptions options) {
  const int64_t batch = std::ssize(requests);
  std::vector<double> moments;
  const auto on_token = [&](int64_t request, Token) {
    if (request == batch - 1) {
      moments.push_back(now());
      const int64_t step = std::ssize(moments) - 1 - kWarmSteps;
      if (step == 0 || step == kTimedSteps) {
        set_profiling(subject.model->backend(), step == 0);
      }
    }
    return false;
  };
  options.batch_tokens = decoding_chunk(batch);
  options.max_running = batch;
  Decoded decoded{
      Engine(*subject.model, options).generate(requests, subject.adapter.get(), on_token)};

  std::vector<double> steps;
  for (int64_t step = kWarmSteps; step < kWarmSteps + kTimedSteps; ++step) {
    steps.push_back(moments.at(step + 1) - moments.at(step));
  }
  decoded.step = {median(steps), kTimedSteps};
  return decoded;
}

/// The floor of a pass halfway through the timed steps, with `tokens` for each sequence.
double decoding_floor(const Rig& rig, const Subject& subject, int64_t batch, int64_t context,
                      int64_t tokens) {
  const Pass pass{.sequences = batch,
                  .cached = context + kWarmSteps + kTimedSteps / 2,
                  .tokens = tokens,
                  .outputs = tokens};
  return rig.floor(forward_cost(subject.slice, subject.adapter.get(), pass));
}

/// The drafter's passes, each of them a bf16 layer and the head. The first is on all checked rows.
double drafting_floor(const Rig& rig, int64_t batch, int64_t context, int64_t drafts) {
  Slice layer({.layers = 1}, {}, rig.miniature);
  layer.quantized = false;
  const auto floor = [&](int64_t tokens) {
    const Pass pass{.sequences = batch, .cached = context, .tokens = tokens};
    return rig.floor(forward_cost(layer, nullptr, pass));
  };
  return floor(1 + drafts) + static_cast<double>(drafts - 1) * floor(1);
}

}  // namespace

void time_decode(const Rig& rig, const Case& work, const Report& report) {
  Subject subject(rig, work);
  for (const int64_t batch : work.tokens) {
    subject.reset_peak();
    const std::vector<Request> requests = decoding_requests(subject, batch, work.context);
    const auto [completions, step] = decode(subject, requests, {});
    const double floor = decoding_floor(rig, subject, batch, work.context, 1);
    Row row = subject.row(batch, step, floor, {{"context", work.context}});
    row.push_back({"correct", scores_alike(*subject.model, subject.adapter.get(), requests.back(),
                                           completions.back())});
    report(row);
  }
}

/// A step that checks three drafts and makes three more, beside a plain one. Random weights' drafts
/// almost never hold, so both give one token.
void time_draft(const Rig& rig, const Case& work, const Report& report) {
  constexpr int64_t kDrafts = 3;
  // These come first, while there is room to stage them.
  auto weights = random_prediction_layer({work.depth, work.also, rig.miniature}, *rig.backend,
                                         rig.data, rig.seed);
  Subject subject(rig, work);
  const auto drafter = std::make_shared<Drafter>(*subject.model, std::move(weights));
  for (const int64_t batch : work.tokens) {
    subject.reset_peak();
    const std::vector<Request> requests = decoding_requests(subject, batch, work.context);
    const Decoded plain = decode(subject, requests, {});
    const Decoded drafted = decode(subject, requests, {.draft_steps = kDrafts, .drafter = drafter});
    const auto alike = [](const Completion& a, const Completion& b) {
      return a.tokens == b.tokens && a.logprobs == b.logprobs;
    };
    const double floor = decoding_floor(rig, subject, batch, work.context, 1 + kDrafts) +
                         drafting_floor(rig, batch, work.context, kDrafts);
    report(subject.row(
        batch, drafted.step, floor,
        {{"context", work.context},
         {"plain_ms", 1e3 * plain.step.seconds},
         {"of_plain", drafted.step.seconds / plain.step.seconds},
         {"accepted", drafted.completions.back().drafts.accepted},
         {"correct", std::ranges::equal(plain.completions, drafted.completions, alike)}}));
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
  constexpr int64_t kGroup = 16;
  const int64_t reply_length = std::max<int64_t>(work.context / 2, 1);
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
      std::vector<Request> requests = subject.requests(episodes, work.context, reply_length);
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
    const Pass reply{.sequences = episodes, .cached = work.context + reply_length / 2, .tokens = 1};
    const Pass whole{
        .sequences = episodes, .tokens = work.context + reply_length - 1, .outputs = reply_length};
    const double floor = rig.floor(forward_cost(slice, adapter, prompts)) +
                         (reply_length - 1) * rig.floor(forward_cost(slice, adapter, reply)) +
                         rig.floor(training_cost(slice, *adapter, whole));
    report(subject.row(episodes, timing, floor,
                       {{"context", work.context},
                        {"rollout_ms", 1e3 * median(rollout_seconds)},
                        {"logprob_gap", gap},
                        {"correct", gap == 0}}));
  }
}

}  // namespace nybble::bench
