#pragma once

#include <future>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "nn/courier.h"

namespace nybble {

/// An expert that the device lacks, and how many rows it has.
struct Demand {
  int32_t expert = 0;
  int32_t rows = 0;
};

/// Divides a layer's missing experts between the CPU and the link, by how long each has been
/// taking.
class MissBalance {
 public:
  /// How many of the first of them the CPU should take, so that both end soonest.
  size_t for_cpu(std::span<const Demand> missing);

  void note_cpu(std::span<const Demand> done, double seconds);
  void note_link(size_t experts, double seconds);

 private:
  double cpu_seconds_ = 0;  ///< these two are for an expert with one row, and zero until measured
  double link_seconds_ = 0;
};

/// Computes routed experts on the CPU, from the source's own pages.
class CpuExperts {
 public:
  /// The source must outlive it.
  CpuExperts(const WeightSource& source, int threads);

  const Backend& backend() const { return *backend_; }

  struct Result {
    Tensor rows;
    double seconds = 0;
  };

  /// Takes each expert's run of `x` through its gate, up and down, which are `stacks`, on another
  /// thread. Only one call may be under way.
  std::future<Result> start(std::span<const Lodger> stacks, std::span<const Demand> experts,
                            Tensor x);

 private:
  const Weight& weight(const Lodger& stack, int32_t expert);

  const WeightSource& source_;
  std::shared_ptr<Backend> backend_;
  std::map<std::pair<const StackForm*, int32_t>, std::shared_ptr<const Weight>> weights_;
};

}  // namespace nybble
