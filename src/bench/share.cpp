// One rank's share of a training step on eight, alone on its device. It does all of that rank's
// work, but what it would exchange is only counted: see comm/silent.h.

#include <algorithm>
#include <cmath>

#include "bench/costs.h"
#include "bench/parts.h"
#include "comm/silent.h"
#include "core/random.h"
#include "models/sharding.h"
#include "train/sft.h"

namespace nybble::bench {
namespace {

constexpr int kRanks = 8;
constexpr float kLearningRate = 1e-5F;

struct Phase {
  double seconds = 0;
  Traffic traffic;
};

Phase measure(const Communicator& ranks, const std::function<void()>& work) {
  const Traffic before = ranks.traffic();
  const double start = now();
  work();
  ranks.backend()->synchronize();
  const Traffic after = ranks.traffic();
  return {now() - start,
          {after.exchanges - before.exchanges, after.sent_bytes - before.sent_bytes,
           after.received_bytes - before.received_bytes}};
}

double gigabytes(int64_t bytes) {
  return static_cast<double>(bytes) / 1e9;
}

/// Only this rank's words have an embedding while the others are silent. Tokens without one would
/// all be alike, and choose the same experts.
std::vector<Example> examples_of_own_words(const Slice& slice, uint64_t seed, int64_t tokens) {
  const Interval words = slice.table.blocks.back().tensors.front().held().rows;
  Random random(seed);
  std::vector<Token> sequence(tokens + 1);
  std::ranges::generate(sequence, [&] {
    return random.between(static_cast<int>(words.begin), static_cast<int>(words.end()) - 1);
  });
  return std::vector(slice.shard.replicas.size(), Example::from(sequence, 1));
}

void time_layout(const Rig& rig, const Case& work, Layout layout, const TrainerOptions& options,
                 const MemoryOptions& memory, const Report& report) {
  require(work.rank > 0, "training needs an adapter of a positive rank");
  Backend& backend = *rig.backend;
  Slice slice(work.depth, work.also, rig.miniature);
  const Slice whole = slice;
  layout.tp = std::min(layout.tp, static_cast<int>(slice.config.heads));
  layout = fit_layout(slice.config, layout, kRanks);
  // The last rank has a sequence's last tokens, which attend to the most keys.
  const Communicator ranks = silent_communicator(kRanks - 1, kRanks, rig.backend);
  slice.place({ranks, layout});
  rig.require_room(slice.bytes());

  const auto model = random_model(slice, rig.backend, rig.activations, rig.data, rig.seed, memory);
  Adapter adapter = random_adapter(*model, rig.data,
                                   {.rank = work.rank,
                                    .alpha = static_cast<float>(work.rank),
                                    .targets = work.targets,
                                    .seed = rig.seed});
  Trainer trainer(*model, &adapter, options);
  for (const int64_t tokens : work.tokens) {
    const std::vector<Example> examples = examples_of_own_words(slice, rig.seed, tokens);
    backend.arena().trim();
    backend.arena().reset_peak();
    double loss = 0;
    double norm = 0;
    const auto pass = [&] { loss = sft_gradients(trainer, examples).loss; };
    measure(ranks, pass);
    const Phase gradients = measure(ranks, pass);
    const Phase update = measure(ranks, [&] { norm = trainer.update(kLearningRate); });

    const Cost cost = training_cost(whole, adapter, {.tokens = tokens, .outputs = tokens});
    report({{"layout", str(layout)},
            {"layers", work.depth.layers},
            {"rank", work.rank},
            {"tokens", tokens},
            {"step_tokens", std::ssize(examples) * tokens},
            {"gradients_ms", 1e3 * gradients.seconds},
            {"floor_ms", 1e3 * rig.floor({.flops = cost.flops / layout.tp})},
            {"update_ms", 1e3 * update.seconds},
            {"exchanges", gradients.traffic.exchanges + update.traffic.exchanges},
            {"sent_gb", gigabytes(gradients.traffic.sent_bytes)},
            {"received_gb", gigabytes(gradients.traffic.received_bytes)},
            {"update_sent_gb", gigabytes(update.traffic.sent_bytes)},
            {"weights_gb", gigabytes(model->weight_bytes())},
            {"parameters", adapter.parameters().count()},
            {"peak_gb", gigabytes(backend.arena().peak_bytes())},
            {"host_gb", gigabytes(arena_of(backend, true).live_bytes())},
            {"correct", std::isfinite(loss) && std::isfinite(norm) && norm > 0}});
  }
}

}  // namespace

void time_share(const Rig& rig, const Case& work, const Report& report) {
  time_layout(rig, work, {8, 8, 1}, {}, {}, report);
}

void time_recipe(const Rig& rig, const Case& work, const Report& report) {
  time_layout(rig, work, {4, 4, 2}, {.optimizer = {.moments = MomentStorage::bf16}},
              {.offload = Offload{.activations = true, .gradients = true, .optimizer = true}},
              report);
}

}  // namespace nybble::bench
