#include "bench/rig.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>
#include <thread>

#include "core/random.h"

namespace nybble::bench {
namespace {

/// Lets a GPU's clocks recover from whatever ran before.
constexpr std::chrono::milliseconds kRest{100};

/// The rate of our own dense product, which is the peak if nothing better is known.
double own_product_rate(const Rig& rig) {
  const int64_t side = rig.miniature ? 128 : rig.backend->device() == "cpu" ? 1024 : 8192;
  const Shape square{side, side};
  const auto weight = rig.data.load({.seed = rig.seed, .shape = square});
  const Tensor x = rig.data.activations(rig.seed, rig.activations, square);
  const Tensor y = rig.backend->empty_like(x);
  const auto multiply = [&](int64_t) { rig.backend->matmul(x, *weight, {}, y); };
  multiply(0);
  return 2 * std::pow(side, 3) / rig.time(2, multiply).seconds;
}

double own_read_rate(const Rig& rig) {
  const Tensor x = rig.data.activations(0, DType::f32, {rig.miniature ? 64 : 32768, 8192});
  const Tensor sum = rig.backend->empty(DType::f32, {1, 1});
  return x.bytes() / rig.time(2, [&](int64_t) { rig.backend->sum_squares(x, sum); }).seconds;
}

}  // namespace

Rig::Rig(const Options& options)
    : backend(open_backend(options.device)),
      activations(options.device.activations),
      seed(options.seed),
      miniature(options.miniature),
      memory(options.memory),
      data(*backend, seed),
      peaks(measure_peaks(*backend, options.device)) {
  if (peaks.bytes_per_second == 0) {
    peaks.bytes_per_second = own_read_rate(*this);
  }
  if (const double own = own_product_rate(*this); own > peaks.flops_per_second) {
    peaks.flops_per_second = own;
    peaks.flops_source = "nybble's own product";
  }
}

uint64_t Rig::seed_for(std::string_view name) const {
  return named_seed(seed, name);
}

double Rig::floor(Cost cost) const {
  return std::max(cost.bytes / peaks.bytes_per_second, cost.flops / peaks.flops_per_second);
}

Timing Rig::time(int64_t count, const std::function<void(int64_t)>& call) const {
  constexpr double kMostSeconds = 0.7;
  constexpr size_t kRounds = 5;
  std::vector<double> rounds;
  backend->synchronize();
  if (backend->device() == "cuda" && !miniature) {
    std::this_thread::sleep_for(kRest);
  }
  set_profiling(*backend, true);
  for (const double first = now(); rounds.size() < kRounds && now() - first < kMostSeconds;) {
    const double start = now();
    for (int64_t index = 0; index < count; ++index) {
      call(index);
    }
    backend->synchronize();
    rounds.push_back(now() - start);
  }
  set_profiling(*backend, false);
  return {median(rounds) / static_cast<double>(count), count * std::ssize(rounds)};
}

void Rig::require_room(int64_t bytes) const {
  constexpr int64_t kMegabyte = 1'000'000;
  const int64_t free = backend->free_bytes();
  require(bytes <= free, "this benchmark's weights take ", bytes / kMegabyte, " MB, and ",
          backend->description(), " has ", free / kMegabyte, " MB free");
}

std::vector<float> Rig::read_row(const Tensor& tensor, int64_t row) const {
  const Tensor widened = backend->empty(DType::f32, {1, tensor.cols()});
  backend->convert(tensor.row_range(row, 1), widened);
  return backend->download<float>(widened);
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

void Deviation::add(double found, double expected) {
  error_ += (found - expected) * (found - expected);
  size_ += expected * expected;
}

double Deviation::relative() const {
  return error_ == 0 ? 0 : std::sqrt(error_ / size_);
}

double worst(const std::vector<Deviation>& deviations) {
  double largest = 0;
  for (const Deviation& deviation : deviations) {
    const double error = deviation.relative();
    largest =
        std::isnan(error) ? std::numeric_limits<double>::infinity() : std::max(largest, error);
  }
  return largest;
}

}  // namespace nybble::bench
