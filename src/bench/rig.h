#pragma once

// What every benchmark uses: a device, its peak rates, a stopwatch and a measure of error.

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "autograd/tape.h"
#include "backend/peaks.h"
#include "bench/bench.h"
#include "bench/random_data.h"

namespace nybble::bench {

/// The least that some work takes.
struct Cost {
  double bytes = 0;  ///< read from memory
  double flops = 0;
};

struct Timing {
  double seconds = 0;  ///< of one call
  int64_t calls = 0;   ///< that were timed
};

struct Rig {
  explicit Rig(const Options& options);

  Context context() const { return {backend.get(), activations}; }
  uint64_t seed_for(std::string_view name) const;

  /// The seconds that the slower of reading and multiplying would take at the peak rates.
  double floor(Cost cost) const;

  /// The median over a few rounds, each of which queues call(0) to call(count - 1) and then waits.
  /// Warming up is left to the caller. A profiler is told of just this work.
  Timing time(int64_t count, const std::function<void(int64_t)>& call) const;

  /// Fails unless the device has room for `bytes` more.
  void require_room(int64_t bytes) const;

  std::vector<float> read_row(const Tensor& tensor, int64_t row) const;

  std::shared_ptr<Backend> backend;
  DType activations;
  uint64_t seed;
  bool miniature;
  MemoryOptions memory;
  RandomData data;
  Peaks peaks;
};

/// Seconds since some fixed moment.
double now();
double median(std::vector<double> values);

/// ‖found − expected‖ / ‖expected‖, over a sample of a result's elements.
class Deviation {
 public:
  /// Rounding to bf16 a few times over gives about a third of this.
  static constexpr double kTolerance = 0.01;

  void add(double found, double expected);
  double relative() const;

 private:
  double error_ = 0;
  double size_ = 0;
};

/// The largest of them, or infinity if one is NaN.
double worst(const std::vector<Deviation>& deviations);

}  // namespace nybble::bench
