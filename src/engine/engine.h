#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/decoder.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"
#include "models/model.h"

namespace nybble {

struct Request {
  std::vector<Token> prompt;
  int64_t max_tokens = 0;  ///< the model's context ends a completion too
  std::vector<Token> stop_tokens;
  SamplingOptions sampling;
};

struct Completion {
  std::vector<Token> tokens;  ///< with the stop token, if one came
  std::vector<float> logprobs;
  bool stopped = false;
};

struct EngineOptions {
  int64_t batch_tokens = 2048;  ///< in one step
  int64_t max_running = 256;
  int64_t cache_tokens = 0;  ///< zero: what the requests need, up to half of the free memory
};

/// Generates for many requests at once. A request's completion does not depend on the others, on
/// the options, or on what the prefix cache holds.
class Engine {
 public:
  using TokenCallback = std::function<void(int64_t request, Token token)>;

  /// The model must outlive the engine.
  explicit Engine(const Model& model, const EngineOptions& options = {});

  /// `adapter` may be null. An exception from `on_token` abandons all of the requests.
  std::vector<Completion> generate(std::span<const Request> requests, const Adapter* adapter,
                                   const TokenCallback& on_token = {});

 private:
  /// The most tokens that the cache holds for this request.
  int64_t cached_length(const Request& request) const;
  void reserve_cache(std::span<const Request> requests);
  void prepare_scheduler(const Adapter* adapter);

  /// Runs one step. Returns the requests that got a token, in the order of `drawn`.
  std::vector<int64_t> step(std::span<const Request> requests, const Adapter* adapter,
                            Drawn& drawn);

  const Model* model_;
  EngineOptions options_;
  std::unique_ptr<KvCache> cache_;
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<Decoder> decoder_;
  /// Of the model and the adapter that the cached prefixes were computed with.
  std::pair<Parameters::Revision, Parameters::Revision> revisions_;
};

}  // namespace nybble
