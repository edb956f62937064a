#include "engine/engine.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "engine/cache_plan.h"
#include "engine/replicas.h"

namespace nybble {
namespace {

/// Drops what drafting gave beyond the token at which the caller ended the request.
void truncate(Scored& scored, size_t size) {
  scored.tokens.resize(size);
  scored.logprobs.resize(size);
  scored.top.resize(std::min(scored.top.size(), size));
  scored.chosen.resize(std::min(scored.chosen.size(), size));
}

void add_event(Completion& completion, Event event) {
  completion.stopped = event.finish == Finish::stop;
  completion.prompt.extend(std::move(event.prompt));
  completion.cached_tokens = event.cached_tokens;
  completion.drafts = event.drafts;
  completion.routed_experts = std::move(event.routed_experts);
  completion.selected_keys = std::move(event.selected_keys);
  completion.extend(std::move(event));
}

}  // namespace

Engine::Engine(const Model& model, const EngineOptions& options)
    : model_(&model), options_(resolved(options, model)) {}

Engine::~Engine() = default;

std::vector<Completion> Engine::generate(std::span<const Request> requests, const Adapter* adapter,
                                         const TokenCallback& on_token) {
  std::vector<Completion> completions(requests.size());
  if (requests.empty()) {
    return completions;
  }
  for (const Request& request : requests) {
    require(request.max_tokens > 0 || request.logprobs.prompt_from,
            "max_tokens must be positive, not ", request.max_tokens);
    request.check(*model_, options_.context_length);
    require(!request.constrained, "a constrained request needs a Service, which takes its masks");
  }
  reserve_cache(requests);
  use_weights(adapter);
  try {
    for (int64_t id = 0; id < std::ssize(requests); ++id) {
      replicas_->add(id, requests[id], adapter_);
    }
    run(completions, on_token);
  } catch (...) {
    replicas_->abandon();
    throw;
  }
  return completions;
}

void Engine::reserve_cache(std::span<const Request> requests) {
  std::vector<int64_t> lengths;
  for (const Request& request : requests) {
    const int64_t prompt = std::ssize(request.prompt);
    lengths.push_back(prompt + std::min(request.max_tokens, options_.context_length - prompt));
  }
  std::ranges::sort(lengths, std::greater());
  lengths.resize(std::min(std::ssize(lengths), options_.max_running));
  const int64_t slack = kPageSize - 1 + Speculator::lookahead(options_.draft_steps);
  const int64_t need = std::accumulate(lengths.begin(), lengths.end(), std::ssize(lengths) * slack);

  const bool grows = options_.cache_tokens == 0 && options_.memory_fraction == 0;
  if (!replicas_ || (grows && need > need_)) {
    adapter_.reset();
    revisions_ = {};
    replicas_.reset();
    need_ = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(need)));
    replicas_ = std::make_unique<Replicas>(*model_, options_, need_);
  }
  require(lengths.front() <= replicas_->runner().context_length(), "a request may reach ",
          lengths.front(), " tokens, and the KV cache has room for ",
          replicas_->runner().context_length(), ": lower max_tokens or shorten the prompt");
}

/// The caller may change the weights between calls, and then the cached prefixes go.
void Engine::use_weights(const Adapter* adapter) {
  const std::pair revisions(model_->parameters().revision(),
                            adapter != nullptr ? adapter->parameters().revision() : nullptr);
  if (revisions == revisions_ && (adapter_ ? adapter_->adapter.get() : nullptr) == adapter) {
    return;
  }
  adapter_.reset();
  revisions_ = {};
  replicas_->runner().drop_unused_adapters();
  replicas_->runner().flush_cache();
  if (adapter != nullptr) {
    adapter_ = replicas_->runner().share({adapter, [](const Adapter*) {}}, "the caller's");
  }
  revisions_ = revisions;
}

void Engine::run(std::span<Completion> completions, const TokenCallback& on_token) {
  for (bool busy = true; busy;) {
    busy = replicas_->runner().step();
    for (Event& event : replicas_->take_events()) {
      if (event.finish == Finish::error) {
        fail(event.error);
      }
      for (size_t index = 0; on_token && index < event.tokens.size(); ++index) {
        if (!on_token(event.id, event.tokens[index])) {
          continue;
        }
        if (index + 1 < event.tokens.size()) {
          truncate(event, index + 1);
          event.finish = Finish::abort;
        }
        replicas_->runner().abort(event.id);
      }
      Completion& completion = completions[event.id];
      add_event(completion, std::move(event));
    }
  }
}

}  // namespace nybble
