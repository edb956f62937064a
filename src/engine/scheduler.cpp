#include "engine/scheduler.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/error.h"

namespace nybble {

void Scheduler::add(int64_t id, std::vector<int32_t> tokens) {
  require(!tokens.empty(), "a sequence needs at least one token");
  require(sequences_.try_emplace(id, Sequence{std::move(tokens)}).second, "sequence ", id,
          " is already scheduled");
  waiting_.push_back(id);
}

std::vector<Work> Scheduler::plan() {
  std::vector<Work> step;
  int64_t budget = limits_.batch_tokens;
  const auto schedule = [&](int64_t id) {
    step.push_back(advance(id, budget));
    budget -= std::ssize(step.back().tokens);
  };

  // Running sequences come first. When pages run out, the youngest starts again later.
  bool preempted = false;
  while (step.size() < running_.size() && budget > 0) {
    const int64_t id = running_[step.size()];
    if (grow(sequences_.at(id))) {
      schedule(id);
      continue;
    }
    evict(sequences_.at(running_.back()));
    waiting_.push_front(running_.back());
    running_.pop_back();
    preempted = true;
  }

  while (!preempted && budget > 0 && !waiting_.empty() &&
         std::ssize(running_) < limits_.max_running && admit(sequences_.at(waiting_.front()))) {
    running_.push_back(waiting_.front());
    waiting_.pop_front();
    schedule(running_.back());
  }
  require(idle() || !step.empty(), "a sequence outgrew the KV cache of ",
          limits_.pages * limits_.page_size, " tokens");
  return step;
}

void Scheduler::finish(int64_t id) {
  evict(sequences_.at(id));
  sequences_.erase(id);
  if (std::erase(running_, id) == 0) {
    std::erase(waiting_, id);
  }
}

std::span<const int32_t> Scheduler::page_tokens(const Sequence& sequence, int64_t page) const {
  return std::span(sequence.tokens).subspan(page * limits_.page_size, limits_.page_size);
}

/// Gives the sequence pages for all of its tokens, if there are enough.
bool Scheduler::grow(Sequence& sequence) {
  const int64_t needed = ceil_div(std::ssize(sequence.tokens), limits_.page_size);
  if (needed - std::ssize(sequence.pages) > pool_.available()) {
    return false;
  }
  while (std::ssize(sequence.pages) < needed) {
    sequence.pages.push_back(pool_.allocate());
  }
  return true;
}

bool Scheduler::admit(Sequence& sequence) {
  // The last token is always computed, since its state gives the next one.
  const int64_t shareable = (std::ssize(sequence.tokens) - 1) / limits_.page_size;
  for (int64_t page = 0; page < shareable; ++page) {
    const PagePool::Found found = pool_.share(sequence.prefix, page_tokens(sequence, page));
    if (found.page < 0) {
      break;
    }
    sequence.pages.push_back(found.page);
    sequence.prefix = found.prefix;
    sequence.computed += limits_.page_size;
  }
  if (grow(sequence)) {
    return true;
  }
  evict(sequence);
  return false;
}

void Scheduler::evict(Sequence& sequence) {
  // Last page first, so that the pool gives up the end of a prefix before its start.
  for (auto page = sequence.pages.rbegin(); page != sequence.pages.rend(); ++page) {
    pool_.release(*page);
  }
  sequence.pages.clear();
  sequence.computed = 0;
  sequence.prefix = PagePool::kEmptyPrefix;
}

Work Scheduler::advance(int64_t id, int64_t budget) {
  Sequence& sequence = sequences_.at(id);
  const int64_t begin = sequence.computed;
  const int64_t end = std::min(std::ssize(sequence.tokens), begin + budget);
  for (int64_t page = begin / limits_.page_size; page < end / limits_.page_size; ++page) {
    sequence.prefix =
        pool_.publish(sequence.pages[page], sequence.prefix, page_tokens(sequence, page));
  }
  sequence.computed = end;
  return {.id = id,
          .tokens = std::span(sequence.tokens).subspan(begin, end - begin),
          .first_position = begin,
          .pages = sequence.pages,
          .samples = end == std::ssize(sequence.tokens)};
}

}  // namespace nybble
