// The cores' limits: each is the best of several runs of a bare loop on every thread.

#include "backend/peaks.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "backend/cpu/cpu_backend.h"

namespace nybble {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

/// The most that `work` says it did, for each second that it took.
template <typename Work>
double best_rate(const Work& work) {
  constexpr int kRuns = 8;
  double best = 0;
  for (int run = 0; run < kRuns; ++run) {
    const auto start = std::chrono::steady_clock::now();
    const auto amount = static_cast<double>(work());
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / taken.count());
  }
  return best;
}

double read_bandwidth(const cpu::Kernels& kernels, ThreadPool& pool) {
  const int64_t bytes = std::clamp(64 * kMiB * pool.size(), 256 * kMiB, 2048 * kMiB);
  cpu::Scratch memory;
  auto* data = memory.get<std::byte>(bytes);
  pool.for_each(bytes, 2 * kMiB,
                [&](int64_t begin, int64_t end) { std::memset(data + begin, 1, end - begin); });
  return best_rate([&] {
    pool.for_each(bytes, 2 * kMiB, [&](int64_t begin, int64_t end) {
      kernels.products->skim(data + begin, end - begin);
    });
    return bytes;
  });
}

double flop_rate(const cpu::Kernels& kernels, ThreadPool& pool) {
  const auto spin = kernels.bf16 != nullptr ? kernels.bf16->spin : kernels.products->spin;
  return best_rate([&] {
    std::atomic<int64_t> multiply_adds = 0;
    pool.for_each(16 * pool.size(), 1, [&](int64_t, int64_t) { multiply_adds += spin(); });
    return 2 * multiply_adds;
  });
}

}  // namespace

Peaks measure_cpu_peaks(const CpuOptions& options) {
  const cpu::Kernels kernels = cpu::choose_kernels(options);
  ThreadPool pool(options.threads);
  return {.bytes_per_second = read_bandwidth(kernels, pool),
          .flops_per_second = flop_rate(kernels, pool),
          .flops_source = kernels.name};
}

}  // namespace nybble
