#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/page_pool.h"

namespace nybble {

struct SchedulerOptions {
  int64_t pages = 0;
  int64_t page_size = 0;
  int64_t batch_tokens = 0;  ///< in one step
  int64_t max_running = 0;
  int64_t max_adapters = INT64_MAX;  ///< among the running sequences
  int64_t lookahead = 0;  ///< positions after a sequence's tokens that it has pages for too
  /// A position's keys depend on the next token too, so that is part of what a page is shared by.
  bool keys_see_next = false;
  bool prefix_cache = true;
  bool longest_prefix_first = false;
};

/// What a sequence may take from the prefix cache.
struct Sharing {
  std::string space;           ///< it shares only with sequences of the same
  int64_t tokens = INT64_MAX;  ///< those from here on are computed at least once
};

/// One sequence's part of a step. The spans last until that sequence is next changed or planned.
struct Work {
  int64_t id = 0;
  std::span<const int32_t> tokens;
  int64_t first_position = 0;
  std::span<const int32_t> pages;
  bool samples = false;  ///< it ends with the sequence's last token
  bool expects = false;  ///< that token is a placeholder
};

/// Decides what each step computes: continuous batching, chunked prefill, shared prefixes and
/// pre-emption. It holds no tensors.
///
/// A page is published when it is planned, so sequences in the same step share it: each layer
/// stores a step's keys before it reads any. Every plan must therefore be run, and in order.
class Scheduler {
 public:
  /// Once this many later sequences have started before a waiting one, no more do.
  static constexpr int64_t kMostOvertakings = 64;

  explicit Scheduler(const SchedulerOptions& options) : options_(options), pool_(options.pages) {}

  /// Queues a sequence, which with the lookahead must never grow past the whole cache.
  /// `adapter` is only compared with others, and may be null.
  void add(int64_t id, std::vector<int32_t> tokens, Sharing sharing = {},
           const void* adapter = nullptr);
  void finish(int64_t id);

  /// The next step: empty if every sequence waits for a token or is held, or for pages that those
  /// have. Answer a Work that samples with `append` or `finish`, at the latest after the next plan.
  std::vector<Work> plan();

  /// Adds a placeholder for a token that is being drawn, so that its step can be planned.
  void expect(int64_t id);
  /// Adds the token that was drawn, in the placeholder's place if there is one.
  void append(int64_t id, int32_t token);
  /// Adds a token whose keys the last step wrote into the lookahead.
  void accept(int64_t id, int32_t token);
  /// A held sequence keeps its place, and is left out of plans.
  void set_held(int64_t id, bool held) { sequences_.at(id).held = held; }

  /// Empties the prefix cache. Running sequences keep their pages.
  void flush();
  /// Fails if a page is leaked or miscounted.
  void check() const;

  std::span<const int32_t> tokens(int64_t id) const { return sequences_.at(id).tokens; }
  int64_t running() const { return std::ssize(running_); }
  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t available_pages() const { return pool_.available(); }
  int64_t preemptions() const { return preemptions_; }

 private:
  /// A sequence's first pages, as the prefix cache knows them.
  struct Match {
    int64_t pages = 0;
    PagePool::Prefix prefix = PagePool::kEmptyPrefix;
  };

  struct Sequence {
    std::vector<int32_t> tokens;
    Sharing sharing;
    const void* adapter = nullptr;
    std::vector<int32_t> pages;
    int64_t computed = 0;  ///< tokens whose keys are in `pages`
    Match published;
    Match seen;  ///< while it waits; some may have been evicted since
    int64_t overtakings = 0;
    bool expects = false;
    bool held = false;
  };

  PagePool::Content next_page(const Sequence& sequence, Match match) const;
  /// Extends `match` by a page of the prefix cache, and returns that page or a negative number.
  int32_t extend(const Sequence& sequence, Match& match) const;
  /// The place in the queue of the sequence to start next, or the queue's length.
  size_t choose();
  bool has_room_for(const void* adapter) const;
  bool admit(size_t place);
  bool grow(Sequence& sequence);
  void evict(Sequence& sequence);
  void stop_running(int64_t id);
  void preempt_youngest();
  void publish(Sequence& sequence);
  Work advance(int64_t id, int64_t budget);

  SchedulerOptions options_;
  PagePool pool_;
  std::unordered_map<int64_t, Sequence> sequences_;
  std::deque<int64_t> waiting_;
  std::vector<int64_t> running_;                       ///< oldest first
  std::unordered_map<const void*, int64_t> adapters_;  ///< how many running sequences have each
  int64_t preemptions_ = 0;
};

}  // namespace nybble
