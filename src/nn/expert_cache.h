#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace nybble {

/// Which routed experts the device holds, and in which of its places. It holds no weights itself.
///
/// The expert that its layer has used least of late makes way. Among equals that is the last one to
/// come: every pass goes through the layers in the same order, so the oldest is needed soonest.
class ExpertCache {
 public:
  /// Every layer has `experts`, and there are at least as many places.
  ExpertCache(size_t layers, int32_t experts, int32_t places);

  struct Arrival {
    int32_t expert = 0;
    int32_t place = 0;
  };

  bool holds_all(size_t layer) const { return held_[layer] == experts_; }
  bool holds(size_t layer, int32_t expert) const { return present_[layer * experts_ + expert]; }
  float usage(size_t layer, int32_t expert) const { return usage_[layer * experts_ + expert]; }

  /// For each expert, each time that its layer runs.
  void count_use(size_t layer, int32_t expert, bool used);

  /// Finds places for experts that a layer lacks, without disturbing those that it `keeps`.
  std::vector<Arrival> admit(size_t layer, std::span<const int32_t> lacking,
                             std::span<const int32_t> keeps);
  /// Finds places for as many of a layer's experts as it can, without disturbing layer `busy`.
  std::vector<Arrival> fill(size_t layer, size_t busy);

  void clear();

 private:
  static constexpr int32_t kNone = -1;

  struct Place {
    int32_t owner = kNone;  ///< layer * experts + expert
    int64_t since = 0;
  };

  /// Takes places whose owners `may_leave`, for as many of `lacking` as those suffice for.
  template <typename MayLeave>
  std::vector<Arrival> take_places(size_t layer, std::span<const int32_t> lacking,
                                   const MayLeave& may_leave);

  int32_t experts_;
  std::vector<Place> places_;
  std::vector<bool> present_;  ///< these two are by owner
  std::vector<float> usage_;
  std::vector<int32_t> held_;  ///< by layer
  int64_t arrivals_ = 0;
};

}  // namespace nybble
