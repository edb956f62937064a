#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "core/dtype.h"
#include "core/error.h"
#include "seeds.h"

namespace nybble {
namespace {

/// Drives a scheduler as the engine does, at random. In place of a model, each cache row holds a
/// hash of its space and of the whole prefix that ends there. Tokens come from an alphabet of two,
/// so that prefixes often match, and the cache is tight.
class Simulation {
 public:
  explicit Simulation(const Random& random)
      : random_(random),
        options_(random_options(random_)),
        overlaps_(options_.lookahead == 0 && chance(2)),
        scheduler_(options_),
        rows_(options_.pages * options_.page_size) {}

  void run() {
    for (int steps = 0; next_id_ < kSequences || !live_.empty(); ++steps) {
      ASSERT_LT(steps, 10'000);
      disturb();
      const std::vector<Work> plan = scheduler_.plan();
      const bool stuck = plan.empty() && in_flight_.empty() && !live_.empty();
      ASSERT_TRUE(!stuck || std::ranges::any_of(live_, [](auto& one) { return one.second.held; }));
      ASSERT_NO_FATAL_FAILURE(compute(plan));
      land();
      draw(plan);
      if (!overlaps_) {
        land();
      }
      scheduler_.check();
    }
    EXPECT_EQ(scheduler_.available_pages(), options_.pages);
  }

  int64_t preemptions() const { return scheduler_.preemptions(); }
  int64_t shared_tokens() const { return shared_tokens_; }

 private:
  static constexpr int kLongest = 24;
  static constexpr int kSequences = 30;

  struct Sequence {
    std::vector<int32_t> tokens;  ///< all that it will ever have, drafts beyond its end included
    int64_t known = 0;
    int64_t end = 0;
    int64_t accepted = 0;  ///< of the drafts in its latest step
    int space = 0;
    int64_t must_compute = INT64_MAX;  ///< the first position that it has yet to compute itself
    bool held = false;
    bool started = false;
  };

  static SchedulerOptions random_options(Random& random) {
    SchedulerOptions options{.page_size = random.between(1, 5),
                             .batch_tokens = random.between(1, 40),
                             .max_running = random.between(1, 8),
                             .max_adapters = random.between(1, 2),
                             .lookahead = random.between(0, 1) * random.between(1, 5)};
    options.keys_see_next = options.lookahead > 0;
    options.prefix_cache = random.between(0, 7) > 0;
    options.longest_prefix_first = random.between(0, 1) > 0;
    options.pages =
        ceil_div(kLongest + options.lookahead, options.page_size) + random.between(0, 12);
    return options;
  }

  bool chance(int one_in) { return nybble::chance(random_, one_in); }

  void add() {
    Sequence sequence{.tokens = std::vector<int32_t>(2 * kLongest),
                      .known = random_.between(1, kLongest / 2),
                      .space = random_.between(0, 2)};
    sequence.end = sequence.known + random_.between(1, kLongest / 2);
    for (int32_t& token : sequence.tokens) {
      token = chance(5) ? 2 : 1;
    }
    if (chance(4)) {
      sequence.must_compute = random_.between(0, kLongest / 2);
    }
    scheduler_.add(next_id_, {sequence.tokens.begin(), sequence.tokens.begin() + sequence.known},
                   {str(sequence.space), sequence.must_compute},
                   sequence.space > 0 ? &adapters_[sequence.space] : nullptr);
    live_[next_id_++] = sequence;
  }

  void finish(int64_t id) {
    scheduler_.finish(id);
    live_.erase(id);
  }

  void disturb() {
    while (next_id_ < kSequences && chance(2)) {
      add();
    }
    for (auto& [id, sequence] : live_) {
      sequence.held = chance(sequence.held ? 2 : 20);
      scheduler_.set_held(id, sequence.held);
    }
    if (const int64_t id = random_.between(0, 10 * kSequences); live_.contains(id)) {
      finish(id);
    }
    if (chance(50)) {
      scheduler_.flush();
    }
  }

  uint64_t key(const Sequence& sequence, int64_t position) const {
    uint64_t hash = sequence.space;
    for (int64_t index = 0; index <= position + (options_.keys_see_next ? 1 : 0); ++index) {
      hash = random_bits(hash, sequence.tokens[index]);
    }
    return hash;
  }

  uint64_t& row(const Work& work, int64_t position) {
    const int64_t size = options_.page_size;
    return rows_.at(work.pages[position / size] * size + position % size);
  }

  /// The work is a run of the sequence's own tokens, and skips none that it must compute.
  void check_tokens(const Work& work, Sequence& sequence) {
    const int64_t end = work.first_position + std::ssize(work.tokens);
    ASSERT_FALSE(work.tokens.empty());
    ASSERT_EQ(work.expects, end > sequence.known);
    ASSERT_EQ(work.samples, end == std::ssize(scheduler_.tokens(work.id)));
    for (int64_t position = work.first_position; position < std::min(end, sequence.known);
         ++position) {
      ASSERT_EQ(work.tokens[position - work.first_position], sequence.tokens[position]);
    }
    ASSERT_LE(work.first_position, sequence.must_compute);
    sequence.must_compute = std::max(sequence.must_compute, end);
    if (!std::exchange(sequence.started, true)) {
      ASSERT_TRUE(options_.prefix_cache || work.first_position == 0);
      shared_tokens_ += work.first_position;
    }
  }

  /// Stores all of a step's keys, then checks every key that each sequence would read.
  void compute(const std::vector<Work>& plan) {
    std::set<int> adapters;
    int64_t tokens = 0;
    for (const Work& work : plan) {
      Sequence& sequence = live_.at(work.id);
      const int64_t end = work.first_position + std::ssize(work.tokens);
      ASSERT_FALSE(sequence.held);
      ASSERT_EQ(std::ranges::count(plan, work.id, &Work::id), 1);
      ASSERT_NO_FATAL_FAILURE(check_tokens(work, sequence));
      ASSERT_GE(std::ssize(work.pages) * options_.page_size, end + options_.lookahead);
      const auto lookahead = static_cast<int>(work.samples ? options_.lookahead : 0);
      sequence.accepted = random_.between(0, lookahead);
      for (int64_t position = work.first_position; position < end + lookahead; ++position) {
        row(work, position) = position < end + sequence.accepted ? key(sequence, position) : 0;
      }
      adapters.insert(sequence.space);
      tokens += std::ssize(work.tokens);
    }
    adapters.erase(0);
    ASSERT_LE(std::ssize(adapters), options_.max_adapters);
    ASSERT_LE(tokens, options_.batch_tokens);
    ASSERT_LE(scheduler_.running(), options_.max_running);
    for (const Work& work : plan) {
      const int64_t end = work.first_position + std::ssize(work.tokens);
      for (int64_t position = 0; position < end; ++position) {
        ASSERT_EQ(row(work, position), key(live_.at(work.id), position)) << "sequence " << work.id;
      }
    }
  }

  void draw(const std::vector<Work>& plan) {
    for (const Work& work : plan) {
      if (!work.samples || !live_.contains(work.id)) {
        continue;
      }
      in_flight_.push_back(work.id);
      if (overlaps_ && live_.at(work.id).known + 1 < kLongest) {
        scheduler_.expect(work.id);
      }
    }
  }

  void land() {
    for (const int64_t id : std::exchange(in_flight_, {})) {
      if (!live_.contains(id)) {
        continue;
      }
      Sequence& sequence = live_.at(id);
      for (int64_t draft = 0; draft < sequence.accepted; ++draft) {
        scheduler_.accept(id, sequence.tokens[sequence.known++]);
        sequence.must_compute = std::max(sequence.must_compute, sequence.known);
      }
      scheduler_.append(id, sequence.tokens[sequence.known++]);
      if (sequence.known >= sequence.end) {
        finish(id);
      }
    }
  }

  Random random_;
  SchedulerOptions options_;
  bool overlaps_;
  Scheduler scheduler_;
  std::vector<uint64_t> rows_;
  std::array<char, 3> adapters_{};
  std::map<int64_t, Sequence> live_;
  std::vector<int64_t> in_flight_;
  int64_t next_id_ = 0;
  int64_t shared_tokens_ = 0;
};

TEST(Scheduler, EverySequenceReadsItsOwnKeysAndFinishes) {
  int64_t preemptions = 0;
  int64_t shared_tokens = 0;
  for_seeds(600, [&](const Random& random) {
    Simulation simulation(random);
    simulation.run();
    preemptions += simulation.preemptions();
    shared_tokens += simulation.shared_tokens();
  });
  EXPECT_GT(preemptions, 1000);
  EXPECT_GT(shared_tokens, 1000);
}

/// With room to spare nothing is evicted, so all that can be shared is.
TEST(Scheduler, APromptSkipsExactlyTheWholePagesThatAnEarlierOneHad) {
  for_seeds(100, [](Random& random) {
    const SchedulerOptions options{.pages = 1000,
                                   .page_size = random.between(1, 5),
                                   .batch_tokens = 1000,
                                   .max_running = 100,
                                   .keys_see_next = chance(random, 2)};
    Scheduler scheduler(options);
    std::vector<std::vector<int32_t>> earlier;
    for (int64_t id = 0; id < 20; ++id) {
      std::vector<int32_t> prompt(random.between(1, 16));
      std::ranges::generate(prompt, [&] { return chance(random, 8) ? 1 : 0; });
      int64_t common = 0;
      for (const std::vector<int32_t>& other : earlier) {
        common = std::max(common, std::ranges::mismatch(prompt, other).in1 - prompt.begin());
      }
      const int64_t shared =
          std::clamp<int64_t>(common - (options.keys_see_next ? 1 : 0), 0, std::ssize(prompt) - 1);
      scheduler.add(id, prompt);
      EXPECT_EQ(scheduler.plan().at(0).first_position, shared - shared % options.page_size);
      if (chance(random, 2)) {
        scheduler.finish(id);
      }
      earlier.push_back(prompt);
    }
  });
}

TEST(Scheduler, SamplesOfOnePromptComputeItsWholePagesOnce) {
  Scheduler scheduler({.pages = 100, .page_size = 4, .batch_tokens = 1000, .max_running = 16});
  for (int64_t id = 0; id < 16; ++id) {
    scheduler.add(id, std::vector<int32_t>(42, 7));
  }
  int64_t tokens = 0;
  for (const Work& work : scheduler.plan()) {
    tokens += std::ssize(work.tokens);
  }
  EXPECT_EQ(tokens, 40 + 16 * 2);
}

TEST(Scheduler, TheLongestCachedPrefixGoesFirstButNothingStarves) {
  for (const bool longest : {false, true}) {
    Scheduler scheduler({.pages = 100,
                         .page_size = 4,
                         .batch_tokens = 100,
                         .max_running = 1,
                         .longest_prefix_first = longest});
    constexpr int64_t kStranger = 1;
    for (int64_t id = 0; id < 100; ++id) {
      scheduler.add(id, std::vector<int32_t>(9, id == kStranger ? 5 : 7));
    }
    int64_t earlier = 0;
    for (int64_t id = scheduler.plan().at(0).id; id != kStranger; id = scheduler.plan().at(0).id) {
      scheduler.finish(id);
      ++earlier;
    }
    EXPECT_EQ(earlier, 1 + (longest ? Scheduler::kMostOvertakings : 0));
  }
}

TEST(Scheduler, AnAdapterThatFindsNoRoomDoesNotStarve) {
  Scheduler scheduler(
      {.pages = 100, .page_size = 4, .batch_tokens = 100, .max_running = 8, .max_adapters = 1});
  const std::array<char, 2> adapters{};
  scheduler.add(0, {1}, {}, &adapters[0]);
  scheduler.add(-1, {1}, {}, &adapters[1]);
  ASSERT_EQ(scheduler.plan().size(), 1);
  for (int64_t id = 1; id <= Scheduler::kMostOvertakings + 1; ++id) {
    scheduler.add(id, {1}, {}, &adapters[0]);
    EXPECT_EQ(scheduler.plan().size(), id <= Scheduler::kMostOvertakings ? 1 : 0);
    scheduler.finish(id - 1);
  }
  EXPECT_EQ(scheduler.plan().at(0).id, -1);
}

TEST(Scheduler, ASequenceLargerThanTheCacheIsAnErrorAndNotAHang) {
  Scheduler scheduler({.pages = 2, .page_size = 4, .batch_tokens = 100, .max_running = 1});
  scheduler.add(0, std::vector<int32_t>(9));
  EXPECT_THROW(scheduler.plan(), Error);
}

}  // namespace
}  // namespace nybble
