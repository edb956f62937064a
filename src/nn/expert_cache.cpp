#include "nn/expert_cache.h"

#include <algorithm>
#include <tuple>

namespace nybble {
namespace {

/// Usage is a moving average over about this many of a layer's steps. It starts at 1, so that the
/// layers which a step has yet to reach never look idler than those behind it.
constexpr float kMemory = 64;

}  // namespace

ExpertCache::ExpertCache(size_t layers, int32_t experts, int32_t places)
    : experts_(experts),
      places_(places),
      present_(layers * experts),
      usage_(layers * experts, 1),
      held_(layers) {}

template <typename MayLeave>
std::vector<ExpertCache::Arrival> ExpertCache::take_places(size_t layer,
                                                           std::span<const int32_t> lacking,
                                                           const MayLeave& may_leave) {
  if (lacking.empty()) {
    return {};
  }
  std::vector<std::tuple<float, int64_t, int32_t>> offers;
  offers.reserve(places_.size());
  for (int32_t place = 0; place < std::ssize(places_); ++place) {
    const auto [owner, since] = places_[place];
    if (owner == kNone) {
      offers.emplace_back(-1, 0, place);
    } else if (may_leave(owner)) {
      offers.emplace_back(usage_[owner], -since, place);
    }
  }
  const auto count = std::min(std::ssize(lacking), std::ssize(offers));
  std::ranges::partial_sort(offers, offers.begin() + count);

  std::vector<Arrival> arrivals;
  for (int64_t index = 0; index < count; ++index) {
    arrivals.push_back({lacking[index], std::get<2>(offers[index])});
    Place& place = places_[arrivals.back().place];
    if (place.owner != kNone) {
      present_[place.owner] = false;
      --held_[place.owner / experts_];
    }
    place = {static_cast<int32_t>(layer) * experts_ + lacking[index], ++arrivals_};
    present_[place.owner] = true;
    ++held_[layer];
  }
  return arrivals;
}

void ExpertCache::count_use(size_t layer, int32_t expert, bool used) {
  float& usage = usage_[layer * experts_ + expert];
  usage += ((used ? 1.0F : 0.0F) - usage) / kMemory;
}

std::vector<ExpertCache::Arrival> ExpertCache::admit(size_t layer, std::span<const int32_t> lacking,
                                                     std::span<const int32_t> keeps) {
  const int32_t first = static_cast<int32_t>(layer) * experts_;
  std::vector<bool> kept(experts_);
  for (const int32_t expert : keeps) {
    kept[expert] = true;
  }
  return take_places(layer, lacking, [&](int32_t owner) {
    return owner < first || owner >= first + experts_ || !kept[owner - first];
  });
}

std::vector<ExpertCache::Arrival> ExpertCache::fill(size_t layer, size_t busy) {
  std::vector<int32_t> lacking;
  for (int32_t expert = 0; expert < experts_; ++expert) {
    if (!present_[layer * experts_ + expert]) {
      lacking.push_back(expert);
    }
  }
  return take_places(layer, lacking, [&](int32_t owner) {
    const size_t home = owner / experts_;
    return home != layer && home != busy;
  });
}

void ExpertCache::clear() {
  std::ranges::fill(places_, Place());
  present_.assign(present_.size(), false);
  std::ranges::fill(held_, 0);
}

}  // namespace nybble
