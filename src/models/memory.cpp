#include "models/memory.h"

#include <algorithm>

#include "backend/link.h"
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

MemoryUse choose_memory_use(const MemoryOptions& options, const ModelConfig& config,
                            const Context& ctx, bool streamed) {
  // Beyond this, GLM-5.2's forward pass on an H100 takes longer than its weights do to arrive.
  constexpr int64_t kEnoughTokens = 65536;
  require(options.sweep_tokens >= 0, "a sweep cannot take ", options.sweep_tokens, " tokens");
  MemoryUse use{streamed, options.offload.value_or(Offload()), options.sweep_tokens};
  if (!options.offload && streamed && !ctx.backend->link().shares_memory()) {
    use.offload = {.activations = true, .gradients = true, .optimizer = true};
  }
  if (use.sweep_tokens == 0 && use.sweeps()) {
    const int64_t room =
        use.offload.activations ? available_host_bytes() : ctx.backend->free_bytes();
    use.sweep_tokens = std::clamp<int64_t>(
        room / 2 / saved_bytes_per_token(config, ctx.activations), 1, kEnoughTokens);
  }
  return use;
}

}  // namespace nybble
