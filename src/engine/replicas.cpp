#include "engine/replicas.h"

#include <algorithm>
#include <utility>

#include "comm/wire.h"
#include "engine/request_fields.h"

namespace nybble {
namespace {

using Report = std::pair<std::vector<Event>, RunnerStats>;

void add_to(RunnerStats& sum, const RunnerStats& term) {
  for (int64_t RunnerStats::* const figure :
       {&RunnerStats::running, &RunnerStats::waiting, &RunnerStats::used_tokens,
        &RunnerStats::cache_tokens, &RunnerStats::steps, &RunnerStats::requests,
        &RunnerStats::aborted, &RunnerStats::failed, &RunnerStats::preemptions,
        &RunnerStats::prompt_tokens, &RunnerStats::cached_tokens, &RunnerStats::generated_tokens}) {
    sum.*figure += term.*figure;
  }
}

}  // namespace

Replicas::Replicas(const Model& model, const EngineOptions& options, int64_t need)
    : runner_(model, options, need),
      group_(model.shard().replicas),
      loads_(group_.size()),
      stats_{.cache_tokens = runner_.stats().cache_tokens * group_.size()} {}

void Replicas::add(int64_t id, Request request, SharedAdapter adapter) {
  const auto replica = static_cast<int>(std::ranges::min_element(loads_) - loads_.begin());
  if (!alone()) {
    const int64_t tokens =
        std::ssize(request.prompt) + std::min(request.max_tokens, runner_.context_length());
    placed_[id] = {replica, tokens, adapter};
    loads_[replica] += tokens;
  }
  if (replica == group_.rank()) {
    runner_.add(id, std::move(request), std::move(adapter));
  }
}

std::vector<Event> Replicas::take_events() {
  if (alone()) {
    return runner_.take_events();
  }
  const std::string own = wire::pack(Report(runner_.take_events(), runner_.stats()));
  std::vector<Event> all;
  stats_ = {};
  for (const std::string& bytes : group_.all_gather_bytes(own)) {
    auto [events, stats] = wire::unpack<Report>(bytes);
    add_to(stats_, stats);
    for (Event& event : events) {
      if (event.finish != Finish::none) {
        const Placed& placed = placed_.at(event.id);
        loads_[placed.replica] -= placed.tokens;
        placed_.erase(event.id);
      }
      all.push_back(std::move(event));
    }
  }
  return all;
}

void Replicas::abandon() {
  placed_.clear();
  std::ranges::fill(loads_, 0);
  runner_.abort_all();
  runner_.settle();
  runner_.take_events();
}

}  // namespace nybble
