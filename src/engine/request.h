#pragma once

// What the engine is asked for, and what it answers.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "models/model.h"

namespace nybble {

struct SamplingOptions {
  float temperature = 1;  ///< zero: always the likeliest token
  int64_t top_k = 0;      ///< zero: no limit
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  uint64_t seed = 0;  ///< with a token's position, decides its draw
  /// Whether the repetition penalty counts the prompt, as transformers does and SGLang does not.
  bool penalize_prompt = true;
  float frequency_penalty = 0;  ///< subtracted for each time that a token has been generated
  float presence_penalty = 0;   ///< subtracted once if it has been
  std::map<Token, float> logit_bias;

  bool penalizes() const {
    return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
  }
};

/// The log-probabilities that are wanted besides those of the generated tokens.
struct LogprobOptions {
  static constexpr int64_t kMostTop = 128;
  static constexpr int64_t kMostChosen = 1024;

  int64_t top = 0;            ///< of this many likeliest tokens, at each position
  std::vector<Token> chosen;  ///< of these, at each position
  /// Of the prompt's tokens from this position on, at temperature 1. They get the other two too.
  std::optional<int64_t> prompt_from;
};

struct Request {
  std::vector<Token> prompt;
  int64_t max_tokens = 0;  ///< the context's end stops a completion too
  std::vector<Token> stop_tokens;
  SamplingOptions sampling;
  int64_t min_tokens = 0;  ///< before which no stop token is drawn
  LogprobOptions logprobs;
  std::string cache_key;     ///< it shares cached prefixes only with requests that have the same
  bool constrained = false;  ///< each token waits for a mask of those allowed
  bool routed_experts = false;
  bool selected_keys = false;

  /// Whether it wants a report on every one of its tokens, so that none may come from the cache.
  bool traced() const { return routed_experts || selected_keys; }

  /// Fails, naming the cause, unless `model` can run it within `context` tokens.
  void check(const Model& model, int64_t context) const;
};

/// Tokens and their log-probabilities: after temperature (or at 1, if that is zero), and before any
/// penalty, mask or filter. That is the figure that the trainer computes.
struct Scored {
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  // For each token, or empty unless they were asked for.
  std::vector<std::vector<std::pair<Token, float>>> top;  ///< best first
  std::vector<std::vector<float>> chosen;

  void extend(Scored later);
};

struct DraftCounts {
  int64_t verifications = 0;
  int64_t drafted = 0;
  int64_t accepted = 0;
};

/// Its tokens end with the stop token, if one came.
struct Completion : Scored {
  bool stopped = false;
  Scored prompt;
  int64_t cached_tokens = 0;  ///< of the prompt
  DraftCounts drafts;
  std::vector<int32_t> routed_experts;  ///< [tokens that were run, mixture layers, top_k]
  std::vector<int32_t> selected_keys;   ///< [tokens that were run, layers, index_topk]
};

enum class Finish : uint8_t { none, stop, length, abort, error };

/// What is new of one request.
struct Event : Scored {
  int64_t id = 0;
  Scored prompt;  ///< whole, in the first event
  Finish finish = Finish::none;
  std::string error;
  int64_t cached_tokens = 0;            ///< of the prompt
  DraftCounts drafts;                   ///< so far
  std::vector<int32_t> routed_experts;  ///< whole, in the last event
  std::vector<int32_t> selected_keys;   ///< likewise

  void merge(Event later);
};

}  // namespace nybble
