#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <map>

#include "core/dtype.h"
#include "core/error.h"
#include "core/random.h"

namespace nybble {
namespace {

/// Stands in for a model: each cache row holds a hash of the whole prefix that ends there.
class FakeCache {
 public:
  explicit FakeCache(const SchedulerLimits& limits)
      : page_size_(limits.page_size), rows_(limits.pages * limits.page_size) {}

  /// Stores all of a step's keys, then checks every key that each sequence would read.
  void run(const Scheduler& scheduler, const std::vector<Work>& step) {
    for (const Work& work : step) {
      const std::vector<uint64_t> keys = keys_of(scheduler, work);
      for (int64_t position = work.first_position; position < std::ssize(keys); ++position) {
        row(work, position) = keys[position];
      }
    }
    for (const Work& work : step) {
      const std::vector<uint64_t> keys = keys_of(scheduler, work);
      for (int64_t position = 0; position < std::ssize(keys); ++position) {
        ASSERT_EQ(row(work, position), keys[position]) << "sequence " << work.id;
      }
    }
  }

 private:
  static std::vector<uint64_t> keys_of(const Scheduler& scheduler, const Work& work) {
    std::vector<uint64_t> keys;
    const size_t end = work.first_position + work.tokens.size();
    for (const int32_t token : scheduler.tokens(work.id).first(end)) {
      keys.push_back(random_bits(keys.empty() ? 0 : keys.back(), token));
    }
    return keys;
  }

  uint64_t& row(const Work& work, int64_t position) {
    return rows_[work.pages[position / page_size_] * page_size_ + position % page_size_];
  }

  int64_t page_size_;
  std::vector<uint64_t> rows_;
};

int64_t tokens_in(const std::vector<Work>& step) {
  int64_t tokens = 0;
  for (const Work& work : step) {
    tokens += std::ssize(work.tokens);
  }
  return tokens;
}

/// Tokens come from an alphabet of two, so that prefixes often match, and the cache is tight.
void run_random_workload(uint64_t seed) {
  constexpr int kLongest = 24;
  Random random(seed);
  SchedulerLimits limits{.page_size = 1 << random.between(0, 2),
                         .batch_tokens = random.between(1, 40),
                         .max_running = random.between(1, 8)};
  limits.pages = ceil_div(kLongest, limits.page_size) + random.between(0, 12);
  Scheduler scheduler(limits);
  FakeCache cache(limits);

  std::map<int64_t, int> remaining;
  for (int64_t id = 0; id < 30; ++id) {
    std::vector<int32_t> prompt(random.between(1, kLongest / 2));
    for (int32_t& token : prompt) {
      token = random.between(0, 4) / 4;
    }
    scheduler.add(id, prompt);
    remaining[id] = random.between(1, kLongest / 2);
  }
  for (int steps = 0; !scheduler.idle(); ++steps) {
    ASSERT_LT(steps, 100'000);
    const std::vector<Work> step = scheduler.plan();
    ASSERT_LE(tokens_in(step), limits.batch_tokens);
    ASSERT_LE(std::ssize(step), limits.max_running);
    ASSERT_NO_FATAL_FAILURE(cache.run(scheduler, step));
    for (const Work& work : step) {
      if (work.samples && --remaining[work.id] == 0) {
        scheduler.finish(work.id);
      } else if (work.samples) {
        scheduler.append(work.id, random.between(0, 1));
      }
    }
  }
  EXPECT_EQ(scheduler.available_pages(), limits.pages);
}

TEST(Scheduler, EverySequenceReadsItsOwnKeysAndFinishes) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    ASSERT_NO_FATAL_FAILURE(run_random_workload(seed)) << "seed " << seed;
  }
}

TEST(Scheduler, SamplesOfOnePromptComputeItsWholePagesOnce) {
  Scheduler scheduler({.pages = 100, .page_size = 4, .batch_tokens = 1000, .max_running = 16});
  for (int64_t id = 0; id < 16; ++id) {
    scheduler.add(id, std::vector<int32_t>(42, 7));
  }
  EXPECT_EQ(tokens_in(scheduler.plan()), 40 + 16 * 2);
}

TEST(Scheduler, ASequenceLargerThanTheCacheIsAnErrorAndNotAHang) {
  Scheduler scheduler({.pages = 2, .page_size = 4, .batch_tokens = 100, .max_running = 1});
  scheduler.add(0, std::vector<int32_t>(9));
  EXPECT_THROW(scheduler.plan(), Error);
}

}  // namespace
}  // namespace nybble
