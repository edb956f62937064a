#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "nn/cpu_experts.h"

namespace nybble {

/// The routed experts of a streamed model: a cache of them on the device, and what a layer does
/// about those that it lacks.
class CachedExperts {
 public:
  /// With `cpu_threads`, the CPU computes some missing experts. The courier must outlive it.
  CachedExperts(Backend& backend, Courier& courier, const WeightSurvey& survey, int64_t places,
                std::optional<int> cpu_threads);

  /// Gives the block of that number its next stack, in the table's order.
  void add(size_t layer, const StackForm& form, Block& block);
  const std::vector<Lodger>& stacks(size_t layer) const { return stacks_[layer]; }

  /// Sends for as much of a layer as fits beside layer `busy`.
  void prefetch(size_t layer, size_t busy);

 private:
  struct Part;
  using Demands = std::vector<Demand>;

  /// Counts the use, and tells the experts that are here from those that are not.
  std::pair<Demands, Demands> sort_out(size_t layer, const std::vector<int32_t>& starts);
  void send_for(size_t layer, const Demands& held, const Demands& missing);
  void send(size_t layer, const std::vector<ExpertCache::Arrival>& arrivals);
  void finish(std::span<Transfer> transfers);

  /// Matrix::supply.
  void supply(size_t layer, size_t stack, const Tensor& offsets);
  /// Block::run_experts.
  Tensor run(size_t layer, const ExpertWork& work);

  Backend& backend_;
  Courier& courier_;
  int64_t places_;
  std::vector<std::shared_ptr<std::byte>> rooms_;  ///< one for each of an expert's matrices
  std::vector<std::vector<Lodger>> stacks_;        ///< by layer
  ExpertCache cache_;
  std::optional<CpuExperts> cpu_;
  MissBalance balance_;
  // Offsets whose experts are here, and ones whose experts are on their way. While they are held,
  // no others have their addresses.
  Tensor present_offsets_;
  Tensor coming_offsets_;
  Delivery delivery_;
};

}  // namespace nybble
