// Steps take seconds, so each is timed once. docs/figures/scale.md has the method.

#include "bench/streaming.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "backend/link.h"
#include "bench/checks.h"
#include "bench/costs.h"
#include "bench/shared_layers.h"
#include "core/random.h"
#include "engine/engine.h"
#include "engine/sweep.h"
#include "nn/streamed_weights.h"
#include "nn/weight_survey.h"
#include "train/grpo.h"
#include "train/sft.h"

namespace nybble::bench {
namespace {

constexpr float kLearningRate = 1e-4F;

double seconds_of(const Rig& rig, const std::function<void()>& work) {
  rig.backend->synchronize();
  const double start = now();
  work();
  rig.backend->synchronize();
  return now() - start;
}

/// Bytes a second, of one large copy from pinned memory.
double link_rate(const Rig& rig) {
  Link& link = rig.backend->link();
  const Tensor near =
      rig.data.activations(rig.seed, DType::bf16, {rig.miniature ? 64 : 32768, 8192});
  const Tensor far = link.host_arena().persistent(near.dtype(), near.shape());
  link.stow({{near, far}}).wait();
  return near.bytes() / rig.time(1, [&](int64_t) { link.fetch({{far, near}}).wait(); }).seconds;
}

enum class Residence : uint8_t {
  resident,
  streamed,  ///< within the rig's limit, or by default; and in any case not all of it
};

/// A case's model at some depth, and its adapter.
class Subject {
 public:
  Subject(const Rig& rig, const Case& work, Depth depth, Residence residence)
      : slice(depth, work.also, rig.miniature), rig_(rig) {
    const double start = now();
    Backend& backend = *rig.backend;
    backend.arena().trim();
    auto source = std::make_unique<SharedLayers>(slice, backend, rig.data, rig.seed);
    sizes = WeightSurvey(backend.link(), slice.table, *source).sizes;
    if (residence == Residence::resident) {
      rig.require_room(sizes.total());
      model =
          std::make_unique<Model>(slice.config, rig.backend, rig.activations, source->resident());
    } else {
      WeightLimits limits = rig.memory.weights;
      const int64_t limit =
          limits.device.value_or(default_weight_memory(sizes, backend.free_bytes()));
      limits.device = std::min(limit, std::max(sizes.total() / 2, sizes.least()));
      limits.host = std::numeric_limits<int64_t>::max();
      layout = plan_weights(sizes, *limits.device);
      auto weights = stream_weights(backend, slice.table, std::move(source), limits);
      require(weights != nullptr, "a slice of one block cannot be streamed");
      model = std::make_unique<Model>(slice.config, rig.backend, rig.activations,
                                      std::move(weights), rig.memory);
    }
    if (work.rank > 0) {
      const AdapterOptions options{.rank = work.rank,
                                   .alpha = static_cast<float>(work.rank),
                                   .targets = work.targets,
                                   .seed = rig.seed,
                                   .shared_outer = true};
      adapter = std::make_unique<Adapter>(random_adapter(*model, rig.data, options));
    }
    backend.arena().trim();
    backend.arena().reset_peak();
    load_seconds = now() - start;
  }

  Trainer trainer(int64_t batch_tokens) const {
    require(adapter != nullptr, "training needs an adapter of a positive rank");
    return {*model, adapter.get(), {.batch_tokens = batch_tokens}};
  }

  double fetched() const { return static_cast<double>(traffic_of(model->weights()).from_host); }

  /// What was run, the figures that every step has, and `more`.
  Row row(int64_t tokens, double seconds, double bytes, double link, const Row& more) const {
    const auto gigabytes = [](int64_t count) { return static_cast<double>(count) / 1e9; };
    Row figures{{"layers", slice.config.layers},
                {"tokens", tokens},
                {"step_s", seconds},
                {"fetched_gb", bytes / 1e9},
                {"link_gb_per_s", link / 1e9},
                {"weight_gb", gigabytes(model->weight_bytes())},
                {"peak_gb", gigabytes(rig_.backend->arena().peak_bytes())},
                {"pinned_gb", gigabytes(rig_.backend->link().host_arena().peak_bytes())},
                {"load_s", load_seconds}};
    figures.insert(figures.end(), more.begin(), more.end());
    return figures;
  }

  Slice slice;
  WeightSizes sizes;
  WeightLayout layout;
  std::unique_ptr<Model> model;
  std::unique_ptr<Adapter> adapter;
  double load_seconds = 0;

 private:
  const Rig& rig_;
};

std::vector<Example> sequences(const Rig& rig, const ModelConfig& config, int64_t count,
                               int64_t length) {
  std::vector<Example> examples;
  examples.reserve(count);
  for (int64_t index = 0; index < count; ++index) {
    examples.push_back(
        Example::from(random_tokens(config, random_bits(rig.seed, index), length + 1), 1));
  }
  return examples;
}

struct Trial {
  SftMetrics first;  ///< of a step on two sequences, which also warms up
  double seconds = 0;
};

/// With no sequences to time, it takes only the first step.
Trial try_slice(const Rig& rig, const Case& work, int64_t mixtures, Residence residence,
                int64_t count) {
  const int64_t dense = work.depth.dense_layers;
  const Subject subject(rig, work, {dense + mixtures, dense}, residence);
  const ModelConfig& config = subject.slice.config;
  Trainer trainer = subject.trainer(work.context);
  Trial trial{sft_step(trainer, sequences(rig, config, 2, work.context), kLearningRate)};
  if (count > 0) {
    const std::vector<Example> examples = sequences(rig, config, count, work.context);
    trial.seconds = seconds_of(rig, [&] { sft_step(trainer, examples, kLearningRate); });
  }
  return trial;
}

/// Pins what a run's first step would, and leaves it for the next to reuse.
void pin_saved_states(const Model& model, int64_t count, int64_t length) {
  if (!model.memory().offload.activations) {
    return;
  }
  const ModelConfig& config = model.config();
  const IndexerConfig& indexer = config.indexer.value();
  const Arena& arena = model.backend().link().host_arena();
  const int64_t packs = packs_per_sweep(count, length, model.memory().sweep_tokens);
  std::vector<Tensor> held;
  for (int64_t index = 0; index < config.layers * packs; ++index) {
    held.push_back(arena.temporary(model.context().activations, {length, config.hidden}));
    if (indexer.owners[index / packs] && length > indexer.top_k) {
      held.push_back(arena.temporary(DType::i32, {length, indexer.top_k}));
    }
  }
}

/// What a step must fetch if each token's experts are a uniform draw.
double uniform_fetch(const Subject& subject, int64_t streams) {
  const MixtureConfig& mixture = subject.slice.config.mixture;
  const double unused = std::pow(
      1 - static_cast<double>(mixture.rule.top_k) / static_cast<double>(mixture.experts), streams);
  const bool cached = subject.layout.cached_experts > 0;
  int64_t dense = 0;
  int64_t experts = -subject.layout.cached_experts;
  for (size_t index = 0; index < subject.sizes.blocks.size(); ++index) {
    dense += subject.layout.resident[index] ? 0 : subject.sizes.blocks[index].dense;
    experts += subject.sizes.blocks[index].experts;
  }
  return static_cast<double>(dense) +
         (cached ? 1 - unused : 1) * static_cast<double>(experts * subject.sizes.expert_bytes);
}

}  // namespace

/// Resident slices of one and of five layers of experts give the speed to compare with. The check
/// is that the second, streamed, has the same loss and gradient.
void time_streamed_training(const Rig& rig, const Case& work, const Report& report) {
  constexpr int64_t kPeriod = 4;  // one layer in this many has an indexer
  const double link = link_rate(rig);
  for (const int64_t tokens : work.tokens) {
    const int64_t count = ceil_div(tokens, work.context);
    const Trial shallow = try_slice(rig, work, 1, Residence::resident, count);
    const Trial deep = try_slice(rig, work, 1 + kPeriod, Residence::resident, count);
    const SftMetrics checked = try_slice(rig, work, 1 + kPeriod, Residence::streamed, 0).first;
    const double layer = (deep.seconds - shallow.seconds) / kPeriod;
    const double resident =
        shallow.seconds +
        layer * static_cast<double>(work.depth.layers - work.depth.dense_layers - 1);

    Subject subject(rig, work, work.depth, Residence::streamed);
    const double start = now();
    Trainer trainer = subject.trainer(work.context);
    pin_saved_states(*subject.model, count, work.context);
    subject.load_seconds += now() - start;
    const std::vector<Example> examples = sequences(rig, subject.slice.config, count, work.context);
    SftMetrics metrics;
    const double passes = seconds_of(rig, [&] { metrics = sft_gradients(trainer, examples); });
    const double update =
        seconds_of(rig, [&] { metrics.gradient_norm = trainer.update(kLearningRate); });
    const double seconds = passes + update;
    const bool alike =
        checked.loss == deep.first.loss && checked.gradient_norm == deep.first.gradient_norm;
    report(subject.row(metrics.tokens, seconds, subject.fetched(), link,
                       {{"update_s", update},
                        {"tokens_per_s", static_cast<double>(metrics.tokens) / seconds},
                        {"resident_layer_ms", 1e3 * layer},
                        {"of_resident", resident / seconds},
                        {"correct", alike && metrics.gradient_norm > 0}}));
  }
}

/// One group's rollouts, and a GRPO step on them with random rewards.
void time_streamed_rl(const Rig& rig, const Case& work, const Report& report) {
  const double link = link_rate(rig);
  const int64_t reply_length = std::max<int64_t>(work.context / 2, 1);
  const Subject subject(rig, work, work.depth, Residence::streamed);
  Trainer trainer = subject.trainer(TrainerOptions().batch_tokens);
  Random random(rig.seed);
  for (const int64_t episodes : work.tokens) {
    require(episodes > 1, "GRPO needs at least two episodes");
    const std::vector<Token> prompt = random_tokens(subject.slice.config, rig.seed, work.context);
    std::vector<Request> requests;
    requests.reserve(episodes);
    for (int64_t index = 0; index < episodes; ++index) {
      requests.push_back({.prompt = prompt,
                          .max_tokens = reply_length,
                          .sampling = {.seed = random_bits(rig.seed, index)}});
    }
    const double before = subject.fetched();
    Group group;
    const double rollout = seconds_of(rig, [&] {
      Engine engine(*subject.model, {.max_running = episodes});
      for (const Completion& completion : engine.generate(requests, subject.adapter.get())) {
        group.push_back({{{prompt, completion}}, random.uniform()});
      }
    });
    GrpoMetrics metrics;
    const double training =
        seconds_of(rig, [&] { metrics = grpo_step(trainer, {&group, 1}, kLearningRate, {}); });
    report(subject.row(episodes, rollout + training, subject.fetched() - before, link,
                       {{"reply_tokens", reply_length},
                        {"rollout_s", rollout},
                        {"logprob_gap", metrics.logprob_gap},
                        {"correct", metrics.logprob_gap == 0 && metrics.gradient_norm > 0}}));
  }
}

/// One run takes every count of streams in turn, from the largest down, as requests end.
/// The CPU's experts are not bit-exact, so with them the only check is that the results are finite.
void time_streamed_decode(const Rig& rig, const Case& work, const Report& report) {
  const auto steps_of = [](int64_t streams) { return std::max<int64_t>(16 / streams, 2); };
  const double link = link_rate(rig);
  const Subject subject(rig, work, work.depth, Residence::streamed);
  std::vector<int64_t> counts = work.tokens;
  std::ranges::sort(counts, std::greater());

  std::vector<Request> requests;
  for (int64_t index = 0; index < counts.front(); ++index) {
    const uint64_t seed = random_bits(rig.seed, index);
    Request request{.prompt = random_tokens(subject.slice.config, seed, work.context),
                    .max_tokens = 1,
                    .sampling = {.seed = seed}};
    for (const int64_t streams : counts) {
      request.max_tokens += index < streams ? steps_of(streams) : 0;
    }
    requests.push_back(std::move(request));
  }
  std::vector<std::pair<double, WeightTraffic>> marks;  // at the end of each step
  const auto on_token = [&](int64_t request, Token) {
    if (request == 0) {
      marks.emplace_back(now(), traffic_of(subject.model->weights()));
    }
    return false;
  };
  const EngineOptions options{.batch_tokens = counts.front() * work.context,
                              .max_running = counts.front()};
  const Completion first =
      Engine(*subject.model, options).generate(requests, subject.adapter.get(), on_token).front();
  const bool helped = rig.memory.weights.cpu_threads.has_value();
  const bool correct =
      helped ? std::ranges::all_of(first.logprobs, [](float x) { return std::isfinite(x); })
             : scores_alike(*subject.model, subject.adapter.get(), requests.front(), first);

  int64_t step = 0;
  for (const int64_t streams : counts) {
    const auto [start, before] = marks.at(step);
    step += steps_of(streams);
    const auto [end, after] = marks.at(step);
    const auto steps = static_cast<double>(steps_of(streams));
    const double seconds = (end - start) / steps;
    const double bytes = static_cast<double>(after.from_host - before.from_host) / steps;
    const double on_cpu = static_cast<double>(after.left_to_cpu - before.left_to_cpu) / steps;
    const double uniform = uniform_fetch(subject, streams);
    const Pass pass{.sequences = streams, .cached = work.context + step, .tokens = 1};
    const double floor =
        std::max(std::min(bytes, uniform) / link,
                 rig.floor(forward_cost(subject.slice, subject.adapter.get(), pass)));
    report(subject.row(streams, seconds, bytes, link,
                       {{"uniform_gb", uniform / 1e9},
                        {"on_cpu_gb", on_cpu / 1e9},
                        {"tokens_per_s", static_cast<double>(streams) / seconds},
                        {"floor_s", floor},
                        {"of_floor", floor / seconds},
                        {"correct", correct}}));
  }
}

}  // namespace nybble::bench
