#include "plan/memory.h"

#include <algorithm>
#include <utility>

#include "models/memory.h"
#include "ops/token_scores.h"
#include "plan/footprint.h"

namespace nybble::plan {
namespace {

constexpr int64_t kValue = size_of(DType::bf16);
constexpr int64_t kWide = size_of(DType::f32);

/// The arena rounds a temporary up by as much as an eighth, and by about this on average.
int64_t rounded(int64_t bytes) {
  return bytes + bytes / 32;
}

int64_t state_bytes(const Share& share, int64_t rows) {
  return ceil_div(rows, share.layout().tp) * share.config().hidden * kValue;
}

int64_t selection_bytes(const Share& share, const Pass& pass, int64_t rows) {
  const ModelConfig& config = share.config();
  return selects_keys(config, pass)
             ? ceil_div(rows, share.layout().tp) * config.indexer->top_k * size_of(DType::i32)
             : 0;
}

/// A chunk's logits and their gradient, and the final states with their norm and gradient. Ranks
/// hold their own logits, all ranks' as they arrive, and those side by side.
int64_t scoring_bytes(const Share& share, int64_t rows) {
  const ModelConfig& config = share.config();
  const int64_t chunk = std::min(rows, rows_scored_at_once(config.vocabulary, config.hidden));
  const int64_t tp = share.layout().tp;
  const int64_t logits = chunk * config.vocabulary;
  const int64_t held = tp > 1 ? kWide * (logits / tp + 2 * logits) : (kWide + kValue) * logits;
  return held + 4 * rows * config.hidden * kValue;
}

/// One micro-batch's way through the layers and back. In a sweep, what lasts from one layer to the
/// next is the sweep's, and the head's turn comes when no layer holds anything.
int64_t micro_batch_bytes(const Share& share, const Job& job, const Setup& setup, const Gpu& gpu) {
  const ModelConfig& config = share.config();
  const Pass pass = micro_batch(job, setup);
  const bool sweeps = setup.sweep_tokens > 0;
  const int64_t state = state_bytes(share, pass.rows());
  const int64_t selection = selection_bytes(share, pass, pass.rows());
  const int64_t scoring = scoring_bytes(share, pass.output_rows());
  const size_t lowest = job.trains() ? share.lowest_adapted() : share.blocks().size();
  const auto adapts_attention = [](const HeldMatrix& matrix) {
    return matrix.role == Role::attention && matrix.adapted();
  };

  int64_t kept = 0;  // for the layers below
  int64_t peak = scoring;
  for (size_t layer = 0; std::cmp_less(layer, config.layers); ++layer) {
    Footprint attention = attention_footprint(share, layer, pass, gpu);
    const Footprint mlp = mlp_footprint(share, layer, pass);
    peak = std::max(peak, kept + state + selection + std::max(attention.forward, mlp.forward));
    if (layer < lowest) {
      continue;
    }
    if (layer == lowest && std::ranges::none_of(share.blocks()[layer].matrices, adapts_attention)) {
      attention = {};
    }
    if (!sweeps) {
      const bool selects = selection > 0 && (layer == lowest || config.indexer->owners[layer]);
      kept += state + (selects ? selection : 0);
    }
    const bool last = std::cmp_equal(layer + 1, config.layers);
    const int64_t above = std::max(mlp.backward, last && !sweeps ? scoring : 0);
    peak = std::max(peak, kept + attention.saved + std::max(attention.backward, mlp.saved + above));
    if (!job.recompute && !sweeps) {
      kept += attention.saved + mlp.saved;
    }
  }
  return rounded(peak);
}

/// Adds what a full sweep keeps of all its micro-batches. A step of several sweeps divides its work
/// evenly and so may hold less, but a later one with shorter rows may fill a single sweep.
void add_sweep(const Share& share, const Job& job, const Setup& setup, Memory& memory) {
  const Pass pass = micro_batch(job, setup);
  const int64_t packs = std::max<int64_t>(setup.sweep_tokens / setup.batch_tokens, 1);
  const int64_t rows = std::min(packs * pass.sequences, setup.own_sequences()) * pass.tokens;
  const int64_t state = state_bytes(share, rows);
  const int64_t selection = selection_bytes(share, pass, rows);
  const ModelConfig& config = share.config();
  const int64_t saved =
      selection > 0 ? ceil_div(rows, share.layout().tp) * saved_bytes_per_token(config, DType::bf16)
                    : config.layers * state;
  if (!job.trains()) {
    memory.device.activations += rounded(state + selection);
  } else if (setup.offload.activations) {
    memory.device.activations += rounded(3 * state + 2 * selection);
    memory.host.activations = rounded(saved);
  } else {
    memory.device.activations += rounded(saved + state);
  }
}

/// One step of the engine: its fullest prefill, and a token's logits for each sequence.
int64_t engine_step_bytes(const Share& share, const Job& job, const Setup& setup, const Gpu& gpu) {
  const ModelConfig& config = share.config();
  const int64_t running = running_sequences(job, setup);
  const int64_t prompts = ceil_div(running, job.samples) * job.prompt_tokens;
  const int64_t rows = std::max(std::min(engine_step_tokens(job, setup), prompts), running);
  const int64_t tokens = std::clamp<int64_t>(job.prompt_tokens, 1, rows);
  const Pass pass{.sequences = rows / tokens,
                  .tokens = tokens,
                  .cached = std::max<int64_t>(job.prompt_tokens - tokens, 0),
                  .outputs = 1};
  int64_t peak = 2 * running * config.vocabulary * kWide;
  for (size_t layer = 0; std::cmp_less(layer, config.layers); ++layer) {
    peak = std::max({peak, attention_footprint(share, layer, pass, gpu).forward,
                     mlp_footprint(share, layer, pass).forward});
  }
  return rounded(peak + state_bytes(share, rows) + selection_bytes(share, pass, rows));
}

/// What is offloaded leaves room on the device for the layers in use and on their way.
void add_adapter(const Share& share, const Job& job, const Setup& setup, Memory& memory) {
  const int64_t values = share.adapter_values();
  const int64_t largest =
      std::ranges::max(share.blocks(), {}, &HeldBlock::adapter_values).adapter_values;
  const auto place = [&](int64_t Parts::* part, int64_t bytes, bool offloaded, int64_t layers) {
    memory.device.*part += bytes * (offloaded ? std::min(layers * largest, values) : values);
    memory.host.*part += offloaded ? bytes * values : 0;
  };
  place(&Parts::adapter, kValue, setup.offload.adapter, 2);
  if (job.trains()) {
    const bool far = setup.offload.optimizer;
    const int64_t moment = setup.moments == MomentStorage::bf16 ? kValue : kWide;
    place(&Parts::gradients, kWide, setup.offload.gradients, 3);
    place(&Parts::optimizer, kWide, far, 0);
    place(&Parts::optimizer, 2 * moment, far || setup.moments == MomentStorage::host, 0);
  }
}

}  // namespace

Memory estimate_memory(const Share& share, const Job& job, const Setup& setup, const Gpu& gpu) {
  Memory memory;
  memory.device.weights = setup.weight_memory
                              ? plan_weights(share.weights(), *setup.weight_memory).bytes
                              : share.weights().total();
  memory.host.weights = setup.pinned_weights;
  add_adapter(share, job, setup, memory);
  if (job.kind != JobKind::serve) {
    memory.device.activations = micro_batch_bytes(share, job, setup, gpu);
    if (setup.sweep_tokens > 0) {
      add_sweep(share, job, setup, memory);
    }
  }
  if (job.generates()) {
    memory.device.activations =
        std::max(memory.device.activations, engine_step_bytes(share, job, setup, gpu));
    memory.device.cache = setup.cache_tokens * share.cache_bytes_per_token(job.fp8_cache);
  }
  return memory;
}

int64_t travelling_bytes(const Share& share, const Setup& setup) {
  if (!setup.weight_memory) {
    return 0;
  }
  const WeightSizes& sizes = share.weights();
  const WeightLayout layout = plan_weights(sizes, *setup.weight_memory);
  int64_t bytes = 0;
  for (size_t index = 0; index < sizes.blocks.size(); ++index) {
    const WeightSizes::Block& block = sizes.blocks[index];
    bytes += block.experts * sizes.expert_bytes + (layout.resident[index] ? 0 : block.dense);
  }
  return bytes;
}

int64_t run_folder_bytes(const Outline& outline, const Job& job) {
  if (!job.trains()) {
    return 0;
  }
  // An adapter's file repeats a shared factor for each expert, and the optimizer's does not.
  AdapterForm unshared = job.adapter;
  for (auto& [module, factors] : unshared) {
    factors = {factors.rank};
  }
  const int64_t adapter = Share(outline, unshared, {1, 1, 1}).adapter_values() * kWide;
  const int64_t moments = Share(outline, job.adapter, {1, 1, 1}).adapter_values() * 2 * kWide;
  return 2 * (adapter + moments) + 2 * adapter;  // and the adapters in adapter/ and best/
}

}  // namespace nybble::plan
