#include "plan/planner.h"

#include <algorithm>
#include <bit>
#include <exception>
#include <iomanip>

#include "engine/cache_plan.h"
#include "models/memory.h"
#include "models/sharding.h"

namespace nybble::plan {
namespace {

constexpr int64_t kMB = 1'000'000;
constexpr int64_t kProcessBytes = 1500 * kMB;  // of the host, for each rank

/// Whole experts before cut ones, and tensor groups within a machine if it has several GPUs.
std::vector<Layout> layouts_to_try(const ModelConfig& config, const Hardware& hardware,
                                   const Layout& wished) {
  constexpr int kWidestGroup = 8;
  const auto ranks = static_cast<int>(hardware.gpus);
  std::vector<Layout> layouts;
  std::exception_ptr refusal;
  const auto consider = [&](const Layout& layout) {
    try {
      const Layout fitted = fit_layout(config, layout, ranks);
      if (std::ranges::count(layouts, fitted) == 0) {
        layouts.push_back(fitted);
      }
    } catch (const Error&) {
      refusal = std::current_exception();
    }
  };
  for (int tp = wished.tp > 0 ? wished.tp : std::min(ranks, kWidestGroup); tp > 0; --tp) {
    if (wished.tp > 0 ? tp == wished.tp : ranks % tp == 0) {
      if (wished.ep == 0) {
        const int etp = std::max(wished.etp, 1);
        consider({tp, ranks / etp, etp});
        consider({tp, static_cast<int>(hardware.gpus_per_machine()) / etp, etp});
      }
      consider({tp, wished.ep, wished.etp});
    }
  }
  if (layouts.empty()) {
    std::rethrow_exception(refusal);
  }
  return layouts;
}

/// The wish, or `first` and ever smaller parts of it, down to `least`.
std::vector<int64_t> descending(std::optional<int64_t> wish, int64_t first, int64_t least,
                                int64_t divisor = 2) {
  std::vector<int64_t> values{wish.value_or(first)};
  while (!wish && values.back() / divisor >= least) {
    values.push_back(values.back() / divisor);
  }
  return values;
}

/// The setups of one layout.
class Search {
 public:
  Search(const Share& share, const Job& job, const Hardware& hardware, const Wishes& wishes,
         bool streamed, bool tight)
      : share_(share),
        job_(job),
        hardware_(hardware),
        wishes_(wishes),
        streamed_(streamed),
        tight_(tight) {}

  /// From the least offloaded to the most.
  std::vector<Offload> offloads() const {
    if (wishes_.offload || hardware_.gpu.unified || !job_.trains()) {
      return {wishes_.offload.value_or(Offload())};
    }
    return {{},
            {.optimizer = true},
            {.activations = true},
            {.activations = true, .optimizer = true},
            {.activations = true, .gradients = true, .optimizer = true},
            {.activations = true, .gradients = true, .optimizer = true, .adapter = true}};
  }

  /// With the largest batches that fit, or else the smallest.
  Estimate largest(const Offload& offload, MomentStorage moments) const {
    Estimate estimate;
    for (const Setup& setup : batches({.layout = share_.layout(),
                                       .ranks = static_cast<int>(hardware_.gpus),
                                       .moments = moments,
                                       .offload = offload})) {
      estimate = fill(setup);
      if (estimate.fits()) {
        estimate.speed = estimate_speed(share_, job_, estimate.setup, hardware_);
        break;
      }
    }
    return estimate;
  }

 private:
  /// An estimate may be a little low, and routing is uneven.
  int64_t room() const { return hardware_.usable_bytes / 100 * 97; }

  std::vector<Setup> batches(Setup setup) const {
    std::vector<Setup> setups;
    if (job_.kind == JobKind::serve) {
      const EngineOptions defaults;
      for (const int64_t running : descending(wishes_.sequences, defaults.max_running, 1)) {
        setup.sequences = running * setup.replicas();
        setup.batch_tokens = wishes_.batch_tokens.value_or(defaults.batch_tokens);
        setups.push_back(setup);
      }
      return setups;
    }
    constexpr int64_t kRankTokens = 4096;
    constexpr int64_t kSweepTokens = 65536;
    constexpr int64_t kFewestSequences = 8;
    const bool sweeps = MemoryUse{streamed_, setup.offload}.sweeps();
    const int64_t least = std::min(std::max<int64_t>(job_.length(), 512), kRankTokens);
    for (const int64_t sweep :
         descending(sweeps ? wishes_.sweep_tokens : 0, kSweepTokens, 4096, 4)) {
      for (const int64_t tokens :
           descending(wishes_.batch_tokens, kRankTokens * setup.layout.tp, least)) {
        const int64_t own = std::max({std::max(sweep, tokens) / job_.length(),
                                      ceil_div(kFewestSequences, setup.replicas())});
        setup.sequences = wishes_.sequences.value_or(own * setup.replicas());
        setup.batch_tokens = tokens;
        setup.sweep_tokens = sweep;
        setups.push_back(setup);
      }
    }
    return setups;
  }

  int64_t token_bytes() const { return share_.cache_bytes_per_token(job_.fp8_cache); }

  /// What the running sequences can use. A trainer's engine allows for all replicas' episodes on
  /// each, and rounds up to a power of two.
  int64_t cache_need(const Setup& setup) const {
    const int64_t tokens = job_.length() + kPageSize - 1;
    if (job_.kind == JobKind::rl) {
      const int64_t need = std::min(setup.sequences, EngineOptions().max_running) * tokens;
      return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(need)));
    }
    return job_.generates() ? wishes_.cache_tokens.value_or(setup.own_sequences() * tokens) : 0;
  }

  /// All that the rest leaves. A trainer's engine takes at most half of the free memory for its
  /// cache, and for long episodes it is better to run fewer at once than to squeeze the weights.
  int64_t weight_memory(const Parts& rest) const {
    const int64_t left = room() - rest.adapter - rest.gradients - rest.optimizer;
    int64_t bytes = left - rest.activations - rest.cache;
    if (job_.kind == JobKind::rl) {
      bytes = std::max(left - rest.cache - std::max(rest.activations, rest.cache),
                       std::min(left / 2, left - 2 * rest.activations));
    }
    const WeightSizes& sizes = share_.weights();
    constexpr int64_t kStep = 100 * kMB;
    return wishes_.weight_memory.value_or(
        std::max(std::min(bytes / kStep * kStep, sizes.total()), sizes.least()));
  }

  /// Gives the weights and the cache their sizes, and sees whether it all fits.
  Estimate fill(Setup setup) const {
    setup.cache_tokens = cache_need(setup);
    Memory memory = estimate_memory(share_, job_, setup, hardware_.gpu);
    Parts& device = memory.device;
    if (streamed_) {
      setup.weight_memory = weight_memory(device);
      device.weights = plan_weights(share_.weights(), *setup.weight_memory).bytes;
    }
    if (job_.kind == JobKind::rl) {
      const int64_t free =
          hardware_.usable_bytes - (device.total() - device.activations - device.cache);
      setup.cache_tokens =
          std::max(std::min(setup.cache_tokens, free / 2 / token_bytes()), job_.length());
    } else if (job_.kind == JobKind::serve && !streamed_ && !wishes_.cache_tokens) {
      const int64_t useful = std::min<int64_t>(
          running_sequences(job_, setup) * share_.config().max_positions, INT32_MAX / 4);
      const int64_t most = setup.cache_tokens + (room() - device.total()) / token_bytes();
      setup.cache_tokens = std::max(setup.cache_tokens, std::min(useful, most / 1024 * 1024));
    }
    device.cache = setup.cache_tokens * token_bytes();

    const int64_t ranks = hardware_.gpus_per_machine();
    if (!hardware_.gpu.unified) {
      setup.pinned_weights = travelling_bytes(share_, setup);
      if (hardware_.host_bytes) {
        // A twentieth is left to the system, and to the files' pages on their way.
        const int64_t left =
            *hardware_.host_bytes / 20 * 19 / ranks - kProcessBytes - memory.host.total();
        setup.pinned_weights = std::clamp<int64_t>(left / kMB * kMB, 0, setup.pinned_weights);
      }
    }
    memory.host.weights = setup.pinned_weights;
    Estimate estimate{setup, memory, ranks * (memory.host.total() + kProcessBytes)};
    estimate.obstacle = obstacle(estimate);
    estimate.tight = estimate.fits() && device_bytes(estimate) > room();
    return estimate;
  }

  int64_t device_bytes(const Estimate& estimate) const {
    const Memory& memory = estimate.memory;
    return memory.device.total() + (hardware_.gpu.unified ? memory.host.total() : 0);
  }

  std::string obstacle(const Estimate& estimate) const {
    const int64_t most = tight_ ? hardware_.usable_bytes : room();
    if (device_bytes(estimate) > most) {
      return str("each GPU would need ", in_units(device_bytes(estimate)), ", and has room for ",
                 in_units(most));
    }
    if (hardware_.host_bytes && estimate.host_bytes > *hardware_.host_bytes) {
      return str("each machine would need ", in_units(estimate.host_bytes),
                 " of host memory, and has ", in_units(*hardware_.host_bytes));
    }
    if (job_.generates() && estimate.setup.cache_tokens < job_.length()) {
      return str("a cache of ", estimate.setup.cache_tokens,
                 " tokens is shorter than one sequence");
    }
    return "";
  }

  const Share& share_;
  const Job& job_;
  const Hardware& hardware_;
  const Wishes& wishes_;
  bool streamed_;
  bool tight_;  ///< whether a setup may take the margin too
};

void check(const Outline& outline, const Job& job, const Wishes& wishes) {
  constexpr int64_t kMost = int64_t{1} << 24;
  require(job.kind != JobKind::score, "a plan is for sft, rl or serve");
  const auto count = [&](std::optional<int64_t> value, const char* what) {
    require(!value || (*value > 0 && *value <= kMost), what, " must be from 1 to ", kMost, ", not ",
            value.value_or(0));
  };
  count(job.reply_tokens, job.generates() ? "a reply's tokens" : "a sequence's tokens");
  count(job.generates() ? job.prompt_tokens : 1, "a prompt's tokens");
  count(job.samples, "the samples of a prompt");
  count(wishes.sequences, "the sequences in a step");
  count(wishes.batch_tokens, "the tokens in a batch");
  count(wishes.sweep_tokens, "the tokens in a sweep");
  require(job.length() <= outline.config().max_positions, "sequences of ", job.length(),
          " tokens are longer than the model's max_position_embeddings, ",
          outline.config().max_positions);
}

Estimate search_layouts(const Outline& outline, const Job& job, const Hardware& hardware,
                        const Wishes& wishes, bool streamed, bool tight) {
  // Simpler setups come first, and give way only to one that is clearly faster.
  constexpr double kClearly = 1.1;
  const auto better = [&](const Estimate& next, const Estimate& best) {
    if (next.fits() != best.fits()) {
      return next.fits();
    }
    return next.fits() ? tokens_per_second(job, next) > kClearly * tokens_per_second(job, best)
                       : next.memory.device.total() < best.memory.device.total();
  };
  std::optional<Estimate> best;
  for (const Layout& layout : layouts_to_try(outline.config(), hardware, wishes.layout)) {
    const Share share(outline, job.adapter, layout);
    const Search search(share, job, hardware, wishes, streamed, tight);
    for (const Offload& offload : search.offloads()) {
      const Estimate next = search.largest(offload, wishes.moments.value_or(MomentStorage::f32));
      if (!best || better(next, *best)) {
        best = next;
      }
    }
  }
  return *best;
}

}  // namespace

double tokens_per_second(const Job& job, const Estimate& estimate) {
  return static_cast<double>(estimate.setup.sequences * job.reply_tokens) /
         estimate.speed.total().seconds();
}

Estimate best_setup(const Outline& outline, const Job& job, const Hardware& hardware,
                    const Wishes& wishes, bool streamed) {
  // Moments in bf16 change the result a little, and a job with no margin may run out of memory.
  std::vector<Wishes> choices{wishes};
  if (!wishes.moments && job.trains()) {
    choices.emplace_back(wishes).moments = MomentStorage::bf16;
  }
  Estimate estimate;
  for (const bool tight : {false, true}) {
    for (const Wishes& choice : choices) {
      estimate = search_layouts(outline, job, hardware, choice, streamed, tight);
      if (estimate.fits()) {
        return estimate;
      }
    }
  }
  return estimate;
}

Plan make_plan(const Outline& outline, const Job& job, const Hardware& hardware,
               const Wishes& wishes) {
  check(outline, job, wishes);
  Plan plan{.resident = best_setup(outline, job, hardware, wishes, false),
            .streamed = best_setup(outline, job, hardware, wishes, true),
            .disk_bytes = outline.checkpoint_bytes() + run_folder_bytes(outline, job)};
  const bool bounded =
      wishes.weight_memory && *wishes.weight_memory < plan.resident.memory.device.weights;
  // Weights that barely fit leave a server's cache room for only a few requests.
  const bool cramped =
      job.kind == JobKind::serve && plan.resident.fits() && plan.streamed.fits() &&
      tokens_per_second(job, plan.streamed) > 2 * tokens_per_second(job, plan.resident);
  plan.streams = bounded || cramped || !plan.resident.fits();

  constexpr int64_t kMostGpus = 64;
  Wishes open = wishes;
  open.layout = Wishes().layout;
  for (auto gpus = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(hardware.gpus))) * 2;
       !plan.resident.fits() && !plan.resident_gpus && gpus <= kMostGpus; gpus *= 2) {
    if (best_setup(outline, job, with_gpus(hardware, gpus), open, false).fits()) {
      plan.resident_gpus = gpus;
    }
  }

  const int64_t to_write = plan.disk_bytes - (outline.has_files() ? outline.checkpoint_bytes() : 0);
  if (hardware.disk_bytes && to_write > *hardware.disk_bytes) {
    for (Estimate* estimate : {&plan.resident, &plan.streamed}) {
      if (estimate->fits()) {
        estimate->obstacle = str("the files would need ", in_units(to_write), " of disk, and ",
                                 in_units(*hardware.disk_bytes), " are free");
      }
    }
  }
  return plan;
}

std::string in_units(int64_t bytes) {
  const bool large = bytes >= 1000 * kMB;
  return str(std::fixed, std::setprecision(1), static_cast<double>(bytes) / (large ? 1e9 : 1e6),
             large ? " GB" : " MB");
}

}  // namespace nybble::plan
