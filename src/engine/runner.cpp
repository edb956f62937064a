// The runner's requests, adapters and accounts. Its steps are in runner_step.cpp.

#include "engine/runner.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/cache_plan.h"
#include "engine/routes.h"

namespace nybble {
namespace {

std::unique_ptr<Speculator> make_speculator(const Model& model, const EngineOptions& options,
                                            const KvCache& cache) {
  if (options.draft_steps == 0) {
    return nullptr;
  }
  return std::make_unique<Speculator>(model, options.drafter, options.draft_steps, cache.size(),
                                      cache.format());
}

std::vector<int32_t> at_most(std::vector<int32_t> values, int64_t size) {
  values.resize(std::min(std::ssize(values), size));
  return values;
}

}  // namespace

Runner::Runner(const Model& model, const EngineOptions& options, int64_t need)
    : model_(&model),
      options_(resolved(options, model)),
      pages_(plan_pages(model, options_, need)),
      cache_(model.backend(), model.context().activations, model.cache_widths(),
             {pages_ + 1, kPageSize}, cache_format(options_)),
      speculator_(make_speculator(model, options_, cache_)),
      decoder_(model, cache_, speculator_.get()),
      scheduler_({.pages = pages_,
                  .page_size = kPageSize,
                  .batch_tokens = options_.batch_tokens,
                  .max_running = options_.max_running,
                  .max_adapters = Adapters::kMost,
                  .lookahead = Speculator::lookahead(options_.draft_steps),
                  .keys_see_next = options_.draft_steps > 0,
                  .prefix_cache = options_.prefix_cache,
                  .longest_prefix_first = options_.longest_prefix_first}) {
  if (*options_.padding) {
    const int64_t positions = 1 + Speculator::lookahead(options_.draft_steps);
    scratch_pages_.assign(ceil_div(positions, kPageSize), static_cast<int32_t>(pages_));
  }
}

int64_t Runner::context_length() const {
  return std::min(options_.context_length,
                  pages_ * kPageSize - Speculator::lookahead(options_.draft_steps));
}

SharedAdapter Runner::share(std::shared_ptr<const Adapter> adapter, std::string identity) {
  require(adapter->base().table == model_->adapter_base().table,
          "this adapter was created or loaded for another model");
  const auto same = std::ranges::find(adapters_, identity, &ServedAdapter::identity);
  if (same != adapters_.end()) {
    return *same;
  }
  return adapters_.emplace_back(std::make_shared<ServedAdapter>(
      ServedAdapter{std::move(adapter), std::move(identity), adapters_shared_++}));
}

void Runner::drop_unused_adapters() {
  std::erase_if(adapters_, [this](const SharedAdapter& shared) {
    if (shared.use_count() > 1) {
      return false;
    }
    decoder_.forget(shared->adapter.get());
    return true;
  });
}

void Runner::add(int64_t id, Request request, SharedAdapter adapter) {
  Job job(std::move(request), std::move(adapter), context_length(), options_.draft_steps);
  schedule(id, jobs_.emplace(id, std::move(job)).first->second.request.prompt);
  ++totals_.requests;
}

void Runner::allow(int64_t id, std::vector<int32_t> mask) {
  if (Job* job = find(id); job != nullptr && job->request.constrained) {
    job->mask = std::move(mask);
    scheduler_.set_held(id, false);
    std::erase(masks_due_, id);
  }
}

void Runner::abort(int64_t id) {
  if (jobs_.contains(id)) {
    emit({.id = id, .finish = Finish::abort});
  }
}

void Runner::abort_all() {
  while (!jobs_.empty()) {
    abort(jobs_.begin()->first);
  }
}

std::vector<Event> Runner::take_events() {
  return std::exchange(events_, {});
}

void Runner::check_cache() const {
  require(scheduler_.running() + scheduler_.waiting() == std::ssize(jobs_), "the scheduler has ",
          scheduler_.running() + scheduler_.waiting(), " sequences for ", jobs_.size(),
          " requests");
  scheduler_.check();
}

RunnerStats Runner::stats() const {
  RunnerStats stats = totals_;
  stats.running = scheduler_.running();
  stats.waiting = scheduler_.waiting();
  stats.used_tokens = (pages_ - scheduler_.available_pages()) * kPageSize;
  stats.cache_tokens = pages_ * kPageSize;
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

Job* Runner::find(int64_t id) {
  const auto found = jobs_.find(id);
  return found != jobs_.end() ? &found->second : nullptr;
}

void Runner::emit(Event event) {
  Job& job = jobs_.at(event.id);
  event.cached_tokens = std::max<int64_t>(job.cached_tokens, 0);
  event.drafts = job.draft_counts;
  totals_.generated_tokens += std::ssize(event.tokens);
  totals_.aborted += event.finish == Finish::abort ? 1 : 0;
  totals_.failed += event.finish == Finish::error ? 1 : 0;
  if (event.finish != Finish::none) {
    const int64_t run = job.prompt_size() + std::max<int64_t>(job.generated - 1, 0);
    event.routed_experts = at_most(std::move(job.routes), run * routes_per_token(model_->config()));
    event.selected_keys = at_most(std::move(job.keys), run * keys_per_token(model_->config()));
    scheduler_.finish(event.id);
    jobs_.erase(event.id);
    std::erase(masks_due_, event.id);
  }
  events_.push_back(std::move(event));
}

/// The step's pages were published but perhaps not written, so its requests start again from an
/// empty prefix cache. The likeliest cause is a want of memory, so the replayed steps go too, and
/// the request with the most work is blamed.
void Runner::recover(std::span<const Work> plan, const std::string& error) {
  std::map<int64_t, int64_t> costs;
  for (const int64_t id : std::exchange(flight_, {}).ids) {
    costs[id] = 0;
  }
  for (const Work& work : plan) {
    costs[work.id] = std::ssize(work.tokens) * (work.first_position + std::ssize(work.tokens));
  }
  std::erase_if(costs, [this](const auto& cost) { return !jobs_.contains(cost.first); });
  if (costs.empty()) {
    for (const auto& [id, job] : jobs_) {
      costs[id] = job.prompt_size();
    }
  }
  for (const auto& [id, cost] : costs) {
    restart(id);
  }
  scheduler_.flush();
  decoder_.forget_all();
  require(model_->ranks().size() == 1, error);

  const auto most = std::ranges::max_element(costs, {}, [](auto& cost) { return cost.second; });
  if (most != costs.end() && std::exchange(jobs_.at(most->first).blamed, true)) {
    emit({.id = most->first, .finish = Finish::error, .error = error});
  }
}

void Runner::restart(int64_t id) {
  Job& job = jobs_.at(id);
  const auto known = scheduler_.tokens(id).first(job.prompt_size() + job.generated);
  std::vector<Token> tokens(known.begin(), known.end());
  job.source = -1;
  scheduler_.finish(id);
  schedule(id, std::move(tokens));
}

void Runner::schedule(int64_t id, std::vector<Token> tokens) {
  const Job& job = jobs_.at(id);
  scheduler_.add(id, std::move(tokens), job.sharing(), job.factors());
  scheduler_.set_held(id, job.request.constrained && job.limit > 0 && job.mask.empty());
}

}  // namespace nybble
