#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace nybble {

/// The cores left by the affinity mask and by a container's CPU quota.
int count_cores();

/// Threads that share loops. The caller works too, and never waits for a sleeping thread to wake.
class ThreadPool {
 public:
  using Body = std::function<void(int64_t begin, int64_t end)>;

  /// `threads` counts the caller. Zero means every core that this process may use.
  explicit ThreadPool(int threads = 0);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  /// Covers [0, count) with calls of `body` on pieces of `grain` (the last may be shorter). The
  /// pieces do not depend on the number of threads. Rethrows a piece's exception. Not reentrant.
  void for_each(int64_t count, int64_t grain, const Body& body);

 private:
  /// Thread i's share of a loop is the pieces i, i + size(), and so on. It claims them on a cache
  /// line of its own, and only then helps with the others' shares.
  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed = 0;
    int64_t pieces = 0;
  };

  void stop();
  void serve(int thread);
  void run_shares(int thread);
  void run_share(int owner);

  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<uint32_t> epoch_ = 0;
  std::atomic<bool> stopping_ = false;
  const Body* body_ = nullptr;
  int64_t count_ = 0;
  int64_t grain_ = 1;
  alignas(64) std::vector<Share> shares_;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> workers_;
};

}  // namespace nybble
