#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/page_pool.h"

namespace nybble {

struct SchedulerLimits {
  int64_t pages = 0;
  int64_t page_size = 0;
  int64_t batch_tokens = 0;  ///< in one step
  int64_t max_running = 0;
};

/// One sequence's part of a step. The spans last until the scheduler is next changed.
struct Work {
  int64_t id = 0;
  std::span<const int32_t> tokens;
  int64_t first_position = 0;
  std::span<const int32_t> pages;
  bool samples = false;  ///< it ends with the sequence's last token
};

/// Decides what each step computes: continuous batching, chunked prefill, shared prefixes and
/// pre-emption. It holds no tensors.
///
/// A page is published when it is planned, so sequences in the same step share it: each layer
/// stores a step's keys before it reads any. Every plan must therefore be run.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits) : limits_(limits), pool_(limits.pages) {}

  /// Queues a sequence, which must never grow past the whole cache.
  void add(int64_t id, std::vector<int32_t> tokens);
  bool idle() const { return sequences_.empty(); }

  /// The next step; empty only when idle. Answer each Work that samples with `append` or `finish`.
  std::vector<Work> plan();
  void append(int64_t id, int32_t token) { sequences_.at(id).tokens.push_back(token); }
  void finish(int64_t id);

  std::span<const int32_t> tokens(int64_t id) const { return sequences_.at(id).tokens; }
  int64_t available_pages() const { return pool_.available(); }

 private:
  struct Sequence {
    std::vector<int32_t> tokens;
    std::vector<int32_t> pages;
    int64_t computed = 0;                              ///< tokens whose keys are in `pages`
    PagePool::Prefix prefix = PagePool::kEmptyPrefix;  ///< of the computed whole pages
  };

  std::span<const int32_t> page_tokens(const Sequence& sequence, int64_t page) const;
  bool grow(Sequence& sequence);
  bool admit(Sequence& sequence);
  void evict(Sequence& sequence);
  Work advance(int64_t id, int64_t budget);

  SchedulerLimits limits_;
  PagePool pool_;
  std::unordered_map<int64_t, Sequence> sequences_;
  std::deque<int64_t> waiting_;
  std::vector<int64_t> running_;  ///< oldest first
};

}  // namespace nybble
