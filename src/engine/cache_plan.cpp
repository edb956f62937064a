#include "engine/cache_plan.h"

#include <algorithm>

#include "comm/transport.h"
#include "engine/drafter.h"
#include "engine/speculator.h"

namespace nybble {
namespace {

int64_t bytes_per_token(const Model& model, const EngineOptions& options) {
  const auto bytes = [&](const CacheWidths& widths) {
    return KvCache::bytes_per_token(model.context().activations, widths, cache_format(options));
  };
  return bytes(model.cache_widths()) +
         (options.draft_steps > 0 ? bytes(options.drafter->cache_widths()) : 0);
}

/// Ranks in lockstep must plan alike, so each figure is that of the one that is worst off.
int64_t least(const Model& model, int64_t own) {
  return std::ranges::min(model.ranks().all_gather_values<int64_t>({own}));
}

int64_t most(const Model& model, int64_t own) {
  return -least(model, -own);
}

/// What the fraction of the device's memory leaves after the weights.
int64_t bytes_within(const Model& model, double fraction, int64_t free) {
  constexpr int64_t kMiB = int64_t{1} << 20;
  const int64_t live = most(model, model.backend().arena().live_bytes());
  const int64_t taken = std::max(live, most(model, model.weight_bytes()));
  const auto allowed = static_cast<int64_t>(fraction * static_cast<double>(free + live));
  require(allowed > taken, "a memory fraction of ", fraction, " is ", allowed / kMiB,
          " MiB, and the weights take ", taken / kMiB, " MiB: nothing is left for the KV cache");
  return allowed - taken;
}

}  // namespace

EngineOptions resolved(EngineOptions options, const Model& model) {
  options.check(model.config().max_positions);
  if (options.context_length == 0) {
    options.context_length = model.config().max_positions;
  }
  require(options.draft_steps == 0 || model.shard().replicas.size() == 1,
          "drafting does not work with data-parallel replicas: leave it out, or raise --tp to ",
          model.shard().ranks.size());
  if (options.draft_steps > 0 && !options.drafter) {
    options.drafter = std::make_shared<Drafter>(model);
  }
  // A streamed step waits for its routes, and a row of padding would fetch experts of its own.
  const bool queues = model.backend().device() != "cpu" && !model.memory().streamed;
  options.overlap = options.overlap.value_or(queues);
  options.padding = options.padding.value_or(queues);
  return options;
}

KvFormat cache_format(const EngineOptions& options) {
  return options.fp8_cache ? KvFormat::fp8 : KvFormat::activations;
}

int64_t plan_pages(const Model& model, const EngineOptions& options, int64_t need) {
  constexpr int64_t kMostTokens = INT32_MAX / 2;
  // A server's cache holds at least this many whole contexts if it can, for the prefix cache's
  // sake.
  constexpr int64_t kFewestContexts = 16;
  const int64_t lookahead = Speculator::lookahead(options.draft_steps);
  const int64_t token_bytes = most(model, bytes_per_token(model, options));
  model.backend().arena().trim();
  const int sharers = model.ranks().size() > 1 ? model.ranks().transport()->sharers() : 1;
  const int64_t free = least(model, model.backend().free_bytes() / sharers);

  int64_t tokens = options.cache_tokens > 0 ? options.cache_tokens : kMostTokens;
  if (options.memory_fraction > 0) {
    tokens = std::min(tokens, bytes_within(model, options.memory_fraction, free) / token_bytes);
  } else if (options.cache_tokens == 0) {
    if (need == kAnyNeed) {
      need = std::clamp(options.max_running, kFewestContexts, kMostTokens) *
             (options.context_length + lookahead + kPageSize);
    }
    tokens = std::min({tokens, need, free / 2 / token_bytes});
  }
  require(tokens <= free / token_bytes, "a KV cache of ", tokens,
          " tokens does not fit: the free "
          "memory holds ",
          free / token_bytes);
  require(tokens > lookahead, "a KV cache of ", tokens, " tokens is too small for any request");
  return ceil_div(tokens, kPageSize);
}

}  // namespace nybble
