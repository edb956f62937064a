// One rank's share of a training step on eight, alone on its device. It does all of that rank's
// work, but what it would exchange is only counted: see comm/silent.h.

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

/// In each direction at once, so the busier one counts.
double link_gigabytes(const Phase& phase) {
  return gigabytes(std::max(phase.traffic.sent_bytes, phase.traffic.received_bytes));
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
  const int replicas = kRanks / layout.tp;
  for (const int64_t tokens : work.tokens) {
    std::vector<Example> examples;
    for (int replica = 0; replica < replicas; ++replica) {
      const uint64_t seed = random_bits(rig.seed, replica);
      examples.push_back(Example::from(random_tokens(slice.config, seed, tokens + 1), 1));
    }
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
            {"step_tokens", replicas * tokens},
            {"gradients_ms", 1e3 * gradients.seconds},
            {"floor_ms", 1e3 * rig.floor({.flops = cost.flops / layout.tp})},
            {"update_ms", 1e3 * update.seconds},
            {"exchanges", gradients.traffic.exchanges + update.traffic.exchanges},
            {"gradients_traffic_gb", link_gigabytes(gradients)},
            {"update_traffic_gb", link_gigabytes(update)},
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
