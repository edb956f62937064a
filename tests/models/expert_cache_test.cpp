#include "nn/expert_cache.h"

#include <algorithm>
#include <functional>
#include <optional>

#include "seeds.h"

namespace nybble {
namespace {

/// A cache beside the device's memory, of which it is told only through arrivals.
class AuditedCache {
 public:
  AuditedCache(size_t layers, int32_t experts, int32_t places)
      : cache_(layers, experts, places), layers_(layers), experts_(experts), places_(places) {}

  /// As a layer's routing does.
  void use(size_t layer, const std::vector<bool>& used) {
    std::vector<int32_t> lacking;
    std::vector<int32_t> keeps;
    for (int32_t expert = 0; expert < experts_; ++expert) {
      cache_.count_use(layer, expert, used[expert]);
      if (used[expert]) {
        (holds({layer, expert}) ? keeps : lacking).push_back(expert);
      }
    }
    const auto arrivals = cache_.admit(layer, lacking, keeps);
    receive(layer, arrivals,
            [&](const Expert& other) { return other.layer == layer && used[other.number]; });
    for (int32_t expert = 0; expert < experts_; ++expert) {
      EXPECT_TRUE(!used[expert] || holds({layer, expert})) << "expert " << expert;
    }
  }

  void prefetch(size_t layer, size_t busy) {
    const auto stays = [&](const Expert& other) {
      return other.layer == layer || other.layer == busy;
    };
    receive(layer, cache_.fill(layer, busy), stays);
    const auto taken = [&](const Place& place) { return place && stays(*place); };
    EXPECT_TRUE(cache_.holds_all(layer) || std::ranges::all_of(places_, taken));
  }

  void clear() {
    cache_.clear();
    std::ranges::fill(places_, Place());
  }

  void check() const {
    for (size_t layer = 0; layer < layers_; ++layer) {
      bool all = true;
      for (int32_t expert = 0; expert < experts_; ++expert) {
        EXPECT_EQ(cache_.holds(layer, expert), holds({layer, expert}));
        all = all && holds({layer, expert});
      }
      EXPECT_EQ(cache_.holds_all(layer), all);
    }
  }

  int64_t evictions() const { return evictions_; }

 private:
  struct Expert {
    size_t layer = 0;
    int32_t number = 0;

    bool operator==(const Expert&) const = default;
  };
  using Place = std::optional<Expert>;

  bool holds(const Expert& expert) const { return std::ranges::count(places_, Place(expert)) > 0; }
  float usage(const Place& place) const {
    return place ? cache_.usage(place->layer, place->number) : -1;
  }

  /// Each arrival takes an empty place, or else that of the least used expert that may leave.
  void receive(size_t layer, const std::vector<ExpertCache::Arrival>& arrivals,
               const std::function<bool(const Expert&)>& stays) {
    for (const auto [expert, index] : arrivals) {
      Place& place = places_.at(index);
      EXPECT_FALSE(holds({layer, expert}));
      EXPECT_FALSE(place && stays(*place));
      for (const Place& other : places_) {
        EXPECT_TRUE((other && stays(*other)) || usage(place) <= usage(other));
      }
      evictions_ += place ? 1 : 0;
      place = {layer, expert};
    }
  }

  ExpertCache cache_;
  size_t layers_;
  int32_t experts_;
  std::vector<Place> places_;
  int64_t evictions_ = 0;
};

TEST(ExpertCache, KnowsWhatEachPlaceHoldsAndEvictsOnlyTheIdlest) {
  int64_t evictions = 0;
  for_seeds(100, [&](Random& random) {
    const int layers = random.between(1, 5);
    const int experts = random.between(1, 7);
    AuditedCache cache(layers, experts, random.between(experts, layers * experts + 1));
    for (int turn = 0; turn < 60; ++turn) {
      const int layer = chance(random, 4) ? random.between(0, layers - 1) : turn % layers;
      std::vector<bool> used(experts);
      for (int expert = 0; expert < experts; ++expert) {
        used[expert] = chance(random, 1 + (expert + layer) % 4);
      }
      cache.use(layer, used);
      if (chance(random, 3)) {
        cache.prefetch(random.between(0, layers - 1), layer);
      }
      if (chance(random, 30)) {
        cache.clear();
      }
      cache.check();
    }
    evictions += cache.evictions();
  });
  EXPECT_GT(evictions, 1000);
}

TEST(ExpertCache, KeepsTheMostUsedAndDoesNotThrashInACycle) {
  ExpertCache cache(4, 4, 8);
  const auto misses = [&](const std::vector<int32_t>& used) {
    size_t count = 0;
    for (size_t layer = 0; layer < 4; ++layer) {
      std::vector<int32_t> lacking;
      for (int32_t expert = 0; expert < 4; ++expert) {
        const bool wanted = std::ranges::count(used, expert) > 0;
        cache.count_use(layer, expert, wanted);
        if (wanted && !cache.holds(layer, expert)) {
          lacking.push_back(expert);
        }
      }
      count += cache.admit(layer, lacking, used).size();
    }
    return count;
  };
  misses({0, 1, 2, 3});
  EXPECT_LE(misses({0, 1, 2, 3}), 12);  // the least recently used would miss all 16
  for (int32_t step = 0; step < 30; ++step) {
    misses({3, step % 3});
  }
  EXPECT_EQ(misses({3}), 0);
}

}  // namespace
}  // namespace nybble
