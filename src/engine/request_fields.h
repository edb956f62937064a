#pragma once

// Requests and answers between ranks: see comm/wire.h.

#include <tuple>

#include "engine/request.h"

namespace nybble {

inline auto fields(SamplingOptions& options) {
  auto& [temperature, top_k, top_p, min_p, repetition, seed, prompt, frequency, presence, bias] =
      options;
  return std::tie(temperature, top_k, top_p, min_p, repetition, seed, prompt, frequency, presence,
                  bias);
}

inline auto fields(LogprobOptions& options) {
  auto& [top, chosen, prompt_from] = options;
  return std::tie(top, chosen, prompt_from);
}

inline auto fields(Request& request) {
  auto& [prompt, most, stops, sampling, least, logprobs, key, constrained, experts, keys] = request;
  return std::tie(prompt, most, stops, sampling, least, logprobs, key, constrained, experts, keys);
}

inline auto fields(Scored& scored) {
  auto& [tokens, logprobs, top, chosen] = scored;
  return std::tie(tokens, logprobs, top, chosen);
}

inline auto fields(Event& event) {
  return std::tie(static_cast<Scored&>(event), event.id, event.prompt, event.finish, event.error,
                  event.cached_tokens, event.drafts, event.routed_experts, event.selected_keys);
}

}  // namespace nybble
