#include "models/memory.h"

#include <algorithm>

#include "backend/link.h"
#include "comm/machine.h"
#include "core/host_memory.h"

namespace nybble {

int64_t saved_bytes_per_token(const ModelConfig& config, DType activations) {
  int64_t bytes = config.layers * config.hidden * size_of(activations);
  for (int64_t layer = 1; config.indexer && layer < config.layers; ++layer) {
    if (config.indexer->owners[layer - 1] && !config.indexer->owners[layer]) {
      bytes += config.indexer->top_k * size_of(DType::i32);
    }
  }
  return bytes;
}

WeightLimits among(const Communicator& ranks, WeightLimits limits) {
  if (ranks.size() > 1) {
    const std::string machine = machine_identity();
    limits.neighbours =
        static_cast<int>(std::ranges::count(ranks.all_gather_bytes(machine), machine));
  }
  return limits;
}

MemoryUse choose_memory_use(const MemoryOptions& options, const ModelConfig& config,
                            const Context& ctx, bool streamed, const Communicator& ranks) {
  // Beyond this, GLM-5.2's forward pass on an H100 takes longer than its weights do to arrive.
  constexpr int64_t kEnoughTokens = 65536;
  require(options.sweep_tokens >= 0, "a sweep cannot take ", options.sweep_tokens, " tokens");
  streamed = std::ranges::max(ranks.all_gather_values(std::vector{streamed ? 1 : 0})) > 0;
  MemoryUse use{streamed, options.offload.value_or(Offload()), options.sweep_tokens};
  use.exact = !streamed || !options.weights.cpu_threads;
  if (!options.offload && streamed && !ctx.backend->link().shares_memory()) {
    use.offload = {.activations = true, .gradients = true, .optimizer = true};
  }
  if (use.sweep_tokens == 0 && use.sweeps()) {
    const bool on_host = use.offload.activations || ctx.backend->link().shares_memory();
    const int64_t room =
        on_host ? available_host_bytes() / among(ranks, {}).neighbours : ctx.backend->free_bytes();
    const int64_t tokens = room / 2 / saved_bytes_per_token(config, ctx.activations);
    const int64_t fewest = std::ranges::min(ranks.all_gather_values(std::vector{tokens}));
    use.sweep_tokens = std::clamp<int64_t>(fewest, 1, kEnoughTokens);
  }
  return use;
}

}  // namespace nybble
