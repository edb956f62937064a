#include "engine/options.h"

#include "core/error.h"

namespace nybble {

void EngineOptions::check(int64_t max_positions) const {
  require(batch_tokens > 0, "batch_tokens must be positive, not ", batch_tokens);
  require(max_running > 0, "max_running must be positive, not ", max_running);
  require(cache_tokens >= 0 && cache_tokens < INT32_MAX / 2,
          "cache_tokens must be from 0 (automatic) to 2^30, not ", cache_tokens);
  require(memory_fraction >= 0 && memory_fraction < 1,
          "memory_fraction must be from 0 (automatic) to below 1, not ", memory_fraction);
  require(context_length >= 0 && context_length <= max_positions,
          "context_length must be from 0 (the model's) to its max_position_embeddings, ",
          max_positions, ", not ", context_length);
  require(draft_steps >= 0 && draft_steps <= kMostDraftSteps, "draft_steps must be from 0 to ",
          kMostDraftSteps, ", not ", draft_steps);
}

}  // namespace nybble
