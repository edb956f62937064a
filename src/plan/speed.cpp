#include "plan/speed.h"

#include <algorithm>
#include <utility>

#include "engine/sweep.h"
#include "plan/kernel_times.h"
#include "plan/memory.h"

namespace nybble::plan {
namespace {

constexpr double kValue = size_of(DType::bf16);
constexpr double kWide = size_of(DType::f32);

/// Puts one replica's kernels and transfers in order.
class Timeline {
 public:
  Timeline(const Share& share, const Job& job, const Setup& setup, const Hardware& hardware)
      : share_(share), job_(job), setup_(setup), hardware_(hardware), kernels_(share, hardware) {
    if (setup.weight_memory) {
      streaming_ = plan_weights(share.weights(), *setup.weight_memory);
      pinned_share_ = static_cast<double>(setup.pinned_weights) /
                      std::max<int64_t>(travelling_bytes(share, setup), 1);
      int64_t experts = 0;
      for (const WeightSizes::Block& block : share.weights().blocks) {
        experts += block.experts;
      }
      hits_ = static_cast<double>(streaming_->cached_experts) / std::max<int64_t>(experts, 1);
    }
  }

  Duration prefill() const {
    const int64_t prompts = ceil_div(setup_.own_sequences(), job_.samples);
    const int64_t step = engine_step_tokens(job_, setup_);
    const int64_t tokens = std::min(job_.prompt_tokens, step);
    const Pass pass{.sequences = std::min(step / tokens, prompts), .tokens = tokens, .outputs = 1};
    Duration total;
    // A long prompt's chunks cost more as it grows. A few of them stand for all.
    const int64_t chunks = std::min<int64_t>(ceil_div(job_.prompt_tokens, tokens), 16);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      Pass part = pass;
      part.cached = (job_.prompt_tokens - tokens) * chunk / std::max<int64_t>(chunks - 1, 1);
      total += engine_step(part);
    }
    return static_cast<double>(prompts) * job_.prompt_tokens / (pass.rows() * chunks) * total;
  }

  Duration decoding_step(int64_t sequences) const {
    const int64_t cached = job_.prompt_tokens + job_.reply_tokens / 2;
    return engine_step({.sequences = sequences, .tokens = 1, .cached = cached, .outputs = 1});
  }

  Duration training() const {
    const Pass pass = micro_batch(job_, setup_);
    const double packs = static_cast<double>(setup_.own_sequences()) / pass.sequences;
    const int64_t whole = ceil_div(setup_.own_sequences(), pass.sequences);
    const int64_t per_sweep = packs_per_sweep(whole, setup_.batch_tokens, setup_.sweep_tokens);
    const auto sweeps = static_cast<double>(ceil_div(whole, per_sweep));
    return sweeps * sweep(pass, packs / sweeps) + update();
  }

 private:
  size_t layers() const { return share_.config().layers; }

  Duration crossing(double bytes) const {
    return {Limit::host_link, bytes / hardware_.gpu.host_rate};
  }

  /// What is not pinned is read from the files, which a machine's ranks share, on its way.
  Duration arrival(double bytes, double other_bytes = 0) const {
    const double rate = hardware_.disk_rate / hardware_.gpus_per_machine();
    return longer(crossing(bytes + other_bytes), {Limit::disk, bytes * (1 - pinned_share_) / rate});
  }

  double missing_dense(size_t block) const {
    return streaming_ && !streaming_->resident[block] ? share_.weights().blocks[block].dense : 0;
  }

  double missing_experts(size_t block, double needed = 1) const {
    if (!streaming_) {
      return 0;
    }
    const WeightSizes& sizes = share_.weights();
    const double fetched = streaming_->cached_experts > 0 ? needed * (1 - hits_) : 1;
    return fetched * sizes.blocks[block].experts * sizes.expert_bytes;
  }

  double missing_adapter(size_t block) const {
    return setup_.offload.adapter ? kValue * share_.blocks()[block].adapter_values : 0;
  }

  /// Which experts a step needs is known only when it reaches them, so it waits for them.
  Duration engine_step(const Pass& pass) const {
    Duration total = kernels_.sampling(pass.sequences) + arrival(missing_dense(layers()));
    for (size_t layer = 0; layer < layers(); ++layer) {
      const double experts = missing_experts(layer, kernels_.experts_needed(layer, pass));
      total += kernels_.forward(layer, pass);
      total += arrival(missing_dense(layer) + experts, missing_adapter(layer));
    }
    return total;
  }

  /// Some micro-batches' way through the layers and back. On one rank, a layer's weights and saved
  /// states arrive while the one before it works. On several, `bench recipe` shows no such gain.
  Duration sweep(const Pass& pass, double packs) const {
    const bool overlaps = setup_.ranks == 1 && (!streaming_ || streaming_->buffers != 1);
    const auto both = [&](const Duration& work, const Duration& transfer) {
      return overlaps ? longer(work, transfer) : work + transfer;
    };
    const double states = setup_.offload.activations ? packs * pass.rows() * kValue *
                                                           share_.config().hidden / setup_.layout.tp
                                                     : 0;
    Duration total =
        packs * kernels_.scoring(pass.output_rows()) + arrival(missing_dense(layers()));
    for (size_t layer = 0; layer < layers(); ++layer) {
      const double weights = missing_dense(layer) + missing_experts(layer);
      const Duration forward = packs * kernels_.forward(layer, pass);
      total += both(forward, arrival(weights, missing_adapter(layer)));
      if (layer < share_.lowest_adapted()) {
        continue;
      }
      const bool again = setup_.sweep_tokens > 0 || (job_.recompute && layer + 1 < layers());
      const double sums =
          setup_.offload.gradients ? kWide * share_.blocks()[layer].adapter_values : 0;
      const double returned = setup_.ranks == 1 ? 0 : states + sums;
      total += crossing(returned);
      total += both((again ? forward : Duration()) + packs * kernels_.backward(layer, pass),
                    arrival(weights, missing_adapter(layer) + states + sums));
    }
    return total;
  }

  /// Zeroing the gradients, summing them over the ranks, their norm, and AdamW.
  Duration update() const {
    const auto values = static_cast<double>(share_.adapter_values());
    const auto touch = [&](double bytes, bool offloaded) {
      constexpr double kInPlace = 1.5;  // times as long as a copy, for a kernel on host memory
      return offloaded ? kInPlace * crossing(bytes * values) : kernels_.traffic(bytes * values);
    };
    const Offload& offload = setup_.offload;
    const double moments = 2 * (setup_.moments == MomentStorage::bf16 ? kValue : kWide);
    Duration total = touch(3 * kWide, offload.gradients) + touch(kValue, offload.adapter);
    if (offload.optimizer) {
      total += touch(kWide + moments, true);  // the link carries both directions at once
    } else if (setup_.moments == MomentStorage::host) {
      constexpr double kUnpinned = 3;  // times as long as from pinned memory
      total += kUnpinned * touch(2 * moments, true);
    } else {
      total += touch(2 * (kWide + moments), false);
    }
    const Share::Copied copied = share_.copied(setup_.ranks);
    total += kernels_.exchanges(copied.tensors, kWide * copied.values, setup_.ranks);
    if (offload.gradients) {  // they are summed on the device
      total += crossing(2 * kWide * copied.values);
    }
    return total;
  }

  const Share& share_;
  const Job& job_;
  const Setup& setup_;
  const Hardware& hardware_;
  KernelTimes kernels_;
  std::optional<WeightLayout> streaming_;
  double pinned_share_ = 1;
  double hits_ = 0;  ///< the share of all experts that the device's cache holds
};

}  // namespace

Speed estimate_speed(const Share& share, const Job& job, const Setup& setup,
                     const Hardware& hardware) {
  const Timeline timeline(share, job, setup, hardware);
  Speed speed;
  if (job.generates()) {
    // Replies that the cache has no room for wait for the others to end.
    const int64_t room = std::max<int64_t>(setup.cache_tokens / job.length(), 1);
    const int64_t waves =
        ceil_div(setup.own_sequences(), std::min(running_sequences(job, setup), room));
    const Duration step = timeline.decoding_step(ceil_div(setup.own_sequences(), waves));
    speed.prefill = timeline.prefill();
    speed.decode = static_cast<double>(waves * (job.reply_tokens - 1)) * step;
    speed.token_seconds = step.seconds();
  }
  if (job.trains()) {
    speed.training = timeline.training();
  }
  return speed;
}

}  // namespace nybble::plan
