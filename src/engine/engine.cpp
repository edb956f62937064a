#include "engine/engine.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace nybble {
namespace {

/// Small, because the samples of one prompt share only its whole pages.
constexpr int64_t kPageSize = 4;

}  // namespace

Engine::Engine(const Model& model, const EngineOptions& options)
    : model_(&model), options_(options) {
  require(options.batch_tokens > 0, "batch_tokens must be positive, not ", options.batch_tokens);
  require(options.max_running > 0, "max_running must be positive, not ", options.max_running);
  require(options.cache_tokens >= 0, "cache_tokens cannot be ", options.cache_tokens);
}

std::vector<Completion> Engine::generate(std::span<const Request> requests, const Adapter* adapter,
                                         const TokenCallback& on_token) {
  std::vector<Completion> completions(requests.size());
  if (requests.empty()) {
    return completions;
  }
  for (const Request& request : requests) {
    model_->check_sequence(request.prompt, "a prompt");
    request.sampling.check();
    require(request.max_tokens > 0, "max_tokens must be positive, not ", request.max_tokens);
    require(std::ssize(request.prompt) < model_->config().max_positions, "a prompt of ",
            request.prompt.size(), " tokens fills the model's whole context");
  }
  reserve_cache(requests);
  prepare_scheduler(adapter);
  for (int64_t id = 0; id < std::ssize(requests); ++id) {
    scheduler_->add(id, requests[id].prompt);
  }

  while (!scheduler_->idle()) {
    Drawn drawn;
    const std::vector<int64_t> ids = step(requests, adapter, drawn);
    for (size_t row = 0; row < ids.size(); ++row) {
      const int64_t id = ids[row];
      const Request& request = requests[id];
      const Token token = drawn.tokens[row];
      Completion& completion = completions[id];
      completion.tokens.push_back(token);
      completion.logprobs.push_back(drawn.logprobs[row]);
      completion.stopped = std::ranges::count(request.stop_tokens, token) > 0;
      if (completion.stopped || std::ssize(scheduler_->tokens(id)) == cached_length(request)) {
        scheduler_->finish(id);
      } else {
        scheduler_->append(id, token);
      }
      if (on_token) {
        on_token(id, token);
      }
    }
  }
  return completions;
}

int64_t Engine::cached_length(const Request& request) const {
  const int64_t prompt = std::ssize(request.prompt);
  const int64_t room = model_->config().max_positions - prompt;
  return prompt + std::min(request.max_tokens, room) - 1;  // the last token is never run
}

void Engine::reserve_cache(std::span<const Request> requests) {
  std::vector<int64_t> needs;
  for (const Request& request : requests) {
    needs.push_back(ceil_div(cached_length(request), kPageSize));
  }
  std::ranges::sort(needs, std::greater());
  needs.resize(std::min(std::ssize(needs), options_.max_running));
  const int64_t together = std::accumulate(needs.begin(), needs.end(), int64_t{0});

  Backend& backend = model_->backend();
  const DType dtype = model_->context().activations;
  const CacheWidths widths = model_->cache_widths();
  const int64_t held = cache_ ? cache_->size().pages : 0;
  int64_t pages = ceil_div(options_.cache_tokens, kPageSize);
  if (pages == 0) {
    pages = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(together)));
    if (pages > held) {
      backend.arena().trim();
      const int64_t page_bytes = kPageSize * KvCache::bytes_per_token(dtype, widths);
      const int64_t affordable = (backend.free_bytes() / page_bytes + held) / 2;
      pages = std::min({pages, affordable, int64_t{INT32_MAX} / kPageSize});
    }
  }
  require(needs.front() <= std::max(pages, held), "a request may reach ", needs.front() * kPageSize,
          " tokens, and the KV cache has room for ", std::max(pages, held) * kPageSize,
          ": lower max_tokens or shorten the prompt");
  if (pages > held) {
    scheduler_.reset();
    decoder_.reset();
    cache_.reset();
    cache_ = std::make_unique<KvCache>(backend, dtype, widths, KvCache::Size{pages, kPageSize});
  }
}

/// Cached prefixes are dropped when the weights have changed, or when a call was abandoned.
void Engine::prepare_scheduler(const Adapter* adapter) {
  const std::pair revisions(model_->parameters().revision(),
                            adapter != nullptr ? adapter->parameters().revision() : nullptr);
  if (scheduler_ && scheduler_->idle() && revisions == revisions_ &&
      decoder_->adapter() == adapter) {
    return;
  }
  decoder_ = std::make_unique<Decoder>(*model_, adapter, *cache_);
  revisions_ = revisions;
  scheduler_ = std::make_unique<Scheduler>(SchedulerLimits{.pages = cache_->size().pages,
                                                           .page_size = kPageSize,
                                                           .batch_tokens = options_.batch_tokens,
                                                           .max_running = options_.max_running});
}

std::vector<int64_t> Engine::step(std::span<const Request> requests, const Adapter* adapter,
                                  Drawn& drawn) {
  std::vector<Segment> segments;
  std::vector<int32_t> outputs;
  std::vector<Draw> draws;
  std::vector<int64_t> ids;
  int32_t rows = 0;
  for (const Work& work : scheduler_->plan()) {
    segments.push_back({work.tokens, work.first_position, work.pages});
    rows += static_cast<int32_t>(work.tokens.size());
    if (work.samples) {
      outputs.push_back(rows - 1);
      draws.push_back({&requests[work.id].sampling, scheduler_->tokens(work.id)});
      ids.push_back(work.id);
    }
  }

  const Context ctx = model_->context();
  if (std::cmp_equal(rows, draws.size())) {
    drawn = sample(ctx, decoder_->logits(segments), draws);
    return ids;
  }
  const Batch batch = pack_batch(*ctx.backend, segments, outputs, cache_.get());
  const Var hidden = model_->forward(ctx, batch, adapter);
  if (!draws.empty()) {
    drawn = sample(ctx, model_->logits(ctx, hidden, adapter).value, draws);
  }
  return ids;
}

}  // namespace nybble
