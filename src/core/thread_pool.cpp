#include "core/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <utility>

#ifdef __linux__
#include <sched.h>
#endif

#include "core/dtype.h"

namespace nybble {
namespace {

/// The cores left by the affinity mask and by a container's CPU quota.
int usable_cores() {
  auto cores = static_cast<int64_t>(std::thread::hardware_concurrency());
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) {
    cores = CPU_COUNT(&mask);
  }
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && quota > 0 && period > 0) {
    cores = std::min(cores, ceil_div(quota, period));
  }
#endif
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

/// Polls for a short while, since a model's kernels follow each other within microseconds.
template <typename Condition>
bool spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      return false;
    }
  }
  return true;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  const int total = threads > 0 ? threads : usable_cores();
  for (int i = 1; i < total; ++i) {
    workers_.emplace_back([this] { serve(); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (std::thread& worker : workers_) {
    worker.join();
  }
}

void ThreadPool::for_each(int64_t count, int64_t grain, const Body& body) {
  grain = std::max<int64_t>(grain, 1);
  if (workers_.empty() || count <= grain) {
    for (int64_t begin = 0; begin < count; begin += grain) {
      body(begin, std::min(begin + grain, count));
    }
    return;
  }
  body_ = &body;
  count_ = count;
  grain_ = grain;
  pieces_ = ceil_div(count, grain);
  unfinished_ = pieces_;
  unclaimed_ = pieces_;
  ++epoch_;
  epoch_.notify_all();
  run_pieces();
  while (!spin_until([&] { return unfinished_ == 0; })) {
    std::this_thread::yield();
  }
  if (error_) {
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void ThreadPool::serve() {
  uint32_t seen = 0;
  while (!stopping_) {
    if (!spin_until([&] { return epoch_ != seen; })) {
      epoch_.wait(seen);
    }
    seen = epoch_;
    run_pieces();
  }
}

void ThreadPool::run_pieces() {
  // The loop's fields are read only while holding a claim, which keeps for_each from returning.
  for (int64_t left = unclaimed_--; left > 0; left = unclaimed_--) {
    const int64_t begin = (pieces_ - left) * grain_;
    try {
      (*body_)(begin, std::min(begin + grain_, count_));
    } catch (...) {
      const std::scoped_lock lock(error_mutex_);
      error_ = std::current_exception();
    }
    --unfinished_;
  }
}

}  // namespace nybble
