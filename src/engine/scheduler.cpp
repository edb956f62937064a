#include "engine/scheduler.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/error.h"

namespace nybble {

void Scheduler::add(int64_t id, std::vector<int32_t> tokens, Sharing sharing, const void* adapter) {
  require(!tokens.empty(), "a sequence needs at least one token");
  require(
      sequences_.try_emplace(id, Sequence{std::move(tokens), std::move(sharing), adapter}).second,
      "sequence ", id, " is already scheduled");
  waiting_.push_back(id);
}

void Scheduler::finish(int64_t id) {
  if (sequences_.at(id).pages.empty()) {
    waiting_.erase(std::ranges::find(waiting_, id));
  } else {
    stop_running(id);
  }
  sequences_.erase(id);
}

std::vector<Work> Scheduler::plan() {
  std::vector<Work> step;
  int64_t budget = options_.batch_tokens;
  const auto schedule = [&](int64_t id) {
    step.push_back(advance(id, budget));
    budget -= std::ssize(step.back().tokens);
  };

  // Running sequences come first. When pages run out, the youngest starts again later.
  const int64_t earlier_preemptions = preemptions_;
  for (size_t place = 0; place < running_.size() && budget > 0;) {
    Sequence& sequence = sequences_.at(running_[place]);
    if (sequence.held || sequence.computed == std::ssize(sequence.tokens)) {
      ++place;
    } else if (grow(sequence)) {
      schedule(running_[place++]);
    } else {
      preempt_youngest();
    }
  }

  while (preemptions_ == earlier_preemptions && budget > 0 && running() < options_.max_running) {
    const size_t place = choose();
    if (place == waiting_.size() || !admit(place)) {
      break;
    }
    schedule(running_.back());
  }
  return step;
}

void Scheduler::expect(int64_t id) {
  Sequence& sequence = sequences_.at(id);
  sequence.tokens.push_back(0);
  sequence.expects = true;
}

void Scheduler::append(int64_t id, int32_t token) {
  Sequence& sequence = sequences_.at(id);
  if (sequence.expects) {
    sequence.tokens.pop_back();
    sequence.expects = false;
  }
  sequence.tokens.push_back(token);
  publish(sequence);
}

void Scheduler::accept(int64_t id, int32_t token) {
  ++sequences_.at(id).computed;
  append(id, token);
}

void Scheduler::flush() {
  pool_.unpublish_all();
  for (const int64_t id : waiting_) {
    sequences_.at(id).seen = {};
  }
}

void Scheduler::check() const {
  require(running_.size() + waiting_.size() == sequences_.size(), "of ", sequences_.size(),
          " sequences, ", running_.size(), " run and ", waiting_.size(), " wait");
  std::vector<int32_t> holds;
  for (const int64_t id : running_) {
    const std::vector<int32_t>& pages = sequences_.at(id).pages;
    holds.insert(holds.end(), pages.begin(), pages.end());
  }
  pool_.check(holds);
}

PagePool::Content Scheduler::next_page(const Sequence& sequence, Match match) const {
  const int64_t size = options_.page_size;
  return {sequence.sharing.space, match.prefix,
          std::span(sequence.tokens)
              .subspan(match.pages * size, size + (options_.keys_see_next ? 1 : 0))};
}

int32_t Scheduler::extend(const Sequence& sequence, Match& match) const {
  // The last token is always computed, since its state gives the next one.
  const int64_t shareable = std::min(std::ssize(sequence.tokens) - 1, sequence.sharing.tokens);
  if (match.pages >= shareable / options_.page_size) {
    return -1;
  }
  const PagePool::Found found = pool_.find(next_page(sequence, match));
  if (found.page >= 0) {
    match = {match.pages + 1, found.prefix};
  }
  return found.page;
}

size_t Scheduler::choose() {
  constexpr int64_t kMostCandidates = 128;
  size_t best = waiting_.size();
  int64_t most_pages = -1;
  int64_t candidates = 0;
  for (size_t place = 0; place < waiting_.size() && candidates < kMostCandidates; ++place) {
    Sequence& sequence = sequences_.at(waiting_[place]);
    if (sequence.held) {
      continue;
    }
    const bool overdue = sequence.overtakings >= kMostOvertakings;
    if (!has_room_for(sequence.adapter)) {
      if (overdue) {
        return best;
      }
      continue;
    }
    if (overdue || !options_.longest_prefix_first) {
      return place;
    }
    while (extend(sequence, sequence.seen) >= 0) {
    }
    if (sequence.seen.pages > most_pages) {
      best = place;
      most_pages = sequence.seen.pages;
    }
    ++candidates;
  }
  return best;
}

bool Scheduler::has_room_for(const void* adapter) const {
  return adapter == nullptr || adapters_.contains(adapter) ||
         std::ssize(adapters_) < options_.max_adapters;
}

bool Scheduler::admit(size_t place) {
  Sequence& sequence = sequences_.at(waiting_[place]);
  for (int32_t page = extend(sequence, sequence.published); page >= 0;
       page = extend(sequence, sequence.published)) {
    pool_.hold(page);
    sequence.pages.push_back(page);
    sequence.computed += options_.page_size;
  }
  if (!grow(sequence)) {
    sequence.seen = sequence.published;
    evict(sequence);
    require(!running_.empty(), "a sequence outgrew the KV cache of ",
            options_.pages * options_.page_size, " tokens");
    return false;
  }
  for (size_t earlier = 0; earlier < place; ++earlier) {
    ++sequences_.at(waiting_[earlier]).overtakings;
  }
  if (sequence.adapter != nullptr) {
    ++adapters_[sequence.adapter];
  }
  running_.push_back(waiting_[place]);
  waiting_.erase(waiting_.begin() + static_cast<std::ptrdiff_t>(place));
  return true;
}

/// Gives the sequence pages for all of its tokens, if there are enough.
bool Scheduler::grow(Sequence& sequence) {
  const int64_t needed =
      ceil_div(std::ssize(sequence.tokens) + options_.lookahead, options_.page_size);
  if (needed - std::ssize(sequence.pages) > pool_.available()) {
    return false;
  }
  while (std::ssize(sequence.pages) < needed) {
    sequence.pages.push_back(pool_.allocate());
  }
  return true;
}

void Scheduler::evict(Sequence& sequence) {
  // Last page first, so that the pool gives up the end of a prefix before its start.
  for (auto page = sequence.pages.rbegin(); page != sequence.pages.rend(); ++page) {
    pool_.release(*page);
  }
  sequence.pages.clear();
  sequence.computed = 0;
  sequence.published = {};
}

void Scheduler::stop_running(int64_t id) {
  Sequence& sequence = sequences_.at(id);
  evict(sequence);
  std::erase(running_, id);
  if (sequence.adapter != nullptr && --adapters_[sequence.adapter] == 0) {
    adapters_.erase(sequence.adapter);
  }
}

void Scheduler::preempt_youngest() {
  const int64_t id = running_.back();
  Sequence& sequence = sequences_.at(id);
  sequence.sharing.tokens = std::max(sequence.sharing.tokens, sequence.computed);
  sequence.overtakings = kMostOvertakings;
  stop_running(id);
  waiting_.push_front(id);
  ++preemptions_;
}

void Scheduler::publish(Sequence& sequence) {
  const int64_t known =
      std::ssize(sequence.tokens) - (sequence.expects ? 1 : 0) - (options_.keys_see_next ? 1 : 0);
  const int64_t whole = std::min(sequence.computed, known) / options_.page_size;
  for (Match& done = sequence.published; options_.prefix_cache && done.pages < whole;) {
    done = {done.pages + 1, pool_.publish(sequence.pages[done.pages], next_page(sequence, done))};
  }
}

Work Scheduler::advance(int64_t id, int64_t budget) {
  Sequence& sequence = sequences_.at(id);
  const int64_t begin = sequence.computed;
  const int64_t end = begin + std::min(std::ssize(sequence.tokens) - begin, budget);
  const bool samples = end == std::ssize(sequence.tokens);
  sequence.computed = end;
  publish(sequence);
  return {.id = id,
          .tokens = std::span(sequence.tokens).subspan(begin, end - begin),
          .first_position = begin,
          .pages = sequence.pages,
          .samples = samples,
          .expects = samples && sequence.expects};
}

}  // namespace nybble
