#include "core/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <system_error>
#include <utility>

#ifdef __linux__
#include <sched.h>
#endif

#include "core/dtype.h"
#include "core/error.h"

namespace nybble {
namespace {

int count_threads(int asked) {
  constexpr int kMost = 4096;
  require(asked >= 0 && asked <= kMost, "the number of threads must be from 0 (every core) to ",
          kMost, ", not ", asked);
  return asked > 0 ? asked : count_cores();
}

/// Leaves the core's units to a thread that shares them.
void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Polls for a while, since a model's kernels follow each other within microseconds, and its steps
/// within a millisecond. After the first few polls, any other thread that wants the core gets it.
template <typename Condition>
bool spin_until(const Condition& condition) {
  constexpr int kPollsPerClock = 16;
  constexpr std::chrono::microseconds kSelfish{50};
  constexpr std::chrono::microseconds kLongest{1000};
  const auto start = std::chrono::steady_clock::now();
  for (int polls = 1; !condition(); ++polls) {
    relax();
    if (polls % kPollsPerClock == 0) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > kLongest) {
        return false;
      }
      if (waited > kSelfish) {
        std::this_thread::yield();
      }
    }
  }
  return true;
}

}  // namespace

int count_cores() {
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

ThreadPool::ThreadPool(int threads) : shares_(count_threads(threads)) {
  try {
    for (int thread = 1; thread < size(); ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("could start only ", workers_.size() + 1, " of ", size(), " threads (", error.what(),
         "): ask for fewer");
  }
}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::stop() {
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
  const int64_t pieces = ceil_div(count, grain);
  unfinished_.store(pieces, std::memory_order_relaxed);
  for (int thread = 0; thread < std::min<int64_t>(size(), pieces); ++thread) {
    Share& share = shares_[thread];
    share.pieces = ceil_div(pieces - thread, size());
    share.unclaimed.store(share.pieces, std::memory_order_release);
  }
  ++epoch_;
  epoch_.notify_all();
  run_shares(0);
  while (!spin_until([&] { return unfinished_ == 0; })) {
    std::this_thread::yield();
  }
  if (error_) {
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void ThreadPool::serve(int thread) {
  uint32_t seen = 0;
  while (!stopping_) {
    if (!spin_until([&] { return epoch_ != seen; })) {
      epoch_.wait(seen);
    }
    seen = epoch_;
    run_shares(thread);
  }
}

void ThreadPool::run_shares(int thread) {
  run_share(thread);
  for (int step = 1; step < size(); ++step) {
    const int owner = (thread + step) % size();
    if (shares_[owner].unclaimed.load(std::memory_order_relaxed) > 0) {
      run_share(owner);
    }
  }
}

void ThreadPool::run_share(int owner) {
  // The loop's fields are read only while holding a claim, which keeps for_each from returning.
  Share& share = shares_[owner];
  int64_t finished = 0;
  for (int64_t left = share.unclaimed--; left > 0; left = left > 1 ? share.unclaimed-- : 0) {
    const int64_t begin = (owner + (share.pieces - left) * size()) * grain_;
    try {
      (*body_)(begin, std::min(begin + grain_, count_));
    } catch (...) {
      const std::scoped_lock lock(error_mutex_);
      error_ = std::current_exception();
    }
    ++finished;
  }
  if (finished > 0) {
    unfinished_ -= finished;
  }
}

}  // namespace nybble
