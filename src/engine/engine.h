#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/options.h"
#include "engine/request.h"
#include "engine/served_adapter.h"

namespace nybble {

class Replicas;

/// Generates for many requests at once, on the caller's thread. A request's completion does not
/// depend on the others, on the options, or on what the prefix cache holds. On several ranks, all
/// make the same calls, their callbacks give the same answers, and all get every completion.
class Engine {
 public:
  /// Returns whether to end that request after this token.
  using TokenCallback = std::function<bool(int64_t request, Token token)>;

  /// The model must outlive the engine.
  explicit Engine(const Model& model, const EngineOptions& options = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// `adapter` may be null. An exception from `on_token` abandons all of the requests.
  std::vector<Completion> generate(std::span<const Request> requests, const Adapter* adapter,
                                   const TokenCallback& on_token = {});

 private:
  void reserve_cache(std::span<const Request> requests);
  void use_weights(const Adapter* adapter);
  void run(std::span<Completion> completions, const TokenCallback& on_token);

  const Model* model_;
  EngineOptions options_;
  std::unique_ptr<Replicas> replicas_;
  int64_t need_ = 0;  ///< the tokens that its cache was planned for
  SharedAdapter adapter_;
  /// Of the model and the adapter that the cached prefixes were computed with.
  std::pair<Parameters::Revision, Parameters::Revision> revisions_;
};

}  // namespace nybble
