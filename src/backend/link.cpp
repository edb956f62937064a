#include "backend/link.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

namespace nybble {

Transfer& Transfer::operator=(Transfer&& other) noexcept {
  abandon();
  finish_ = std::exchange(other.finish_, nullptr);
  return *this;
}

void Transfer::wait() {
  if (finish_) {
    std::exchange(finish_, nullptr)();
  }
}

void Transfer::abandon() noexcept {
  try {
    wait();
  } catch (...) {  // NOLINT(bugprone-empty-catch): nothing will use what failed to arrive
  }
}

/// Threads that take jobs from one queue, and sleep while it is empty.
class Link::Readers {
 public:
  using Job = std::packaged_task<void(size_t reader)>;

  Readers() {
    for (size_t reader = 0; reader < kReaders; ++reader) {
      threads_.emplace_back([this, reader](const std::stop_token& stop) { serve(stop, reader); });
    }
  }

  std::shared_future<void> add(Job job) {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    added_.notify_one();
    return jobs_.back().get_future();
  }

 private:
  void serve(const std::stop_token& stop, size_t reader) {
    std::unique_lock lock(mutex_);
    while (added_.wait(lock, stop, [&] { return !jobs_.empty(); })) {
      Job job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job(reader);
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<Job> jobs_;
  std::vector<std::jthread> threads_;
};

Link::Link() = default;
Link::~Link() = default;

Transfer Link::start_readers(std::span<const Move> moves, const Place& place) {
  const auto shared = std::make_shared<const Place>(place);
  std::vector<std::shared_future<void>> jobs;
  for (const Move& move : moves) {
    if (!move.image.row) {
      if (!readers_) {
        readers_ = std::make_unique<Readers>();
      }
      jobs.push_back(readers_->add(
          Readers::Job([shared, move](size_t reader) { (*shared)(reader, move, move.read()); })));
    }
  }
  return Transfer([jobs] {
    std::ranges::for_each(jobs, &std::shared_future<void>::wait);
    std::ranges::for_each(jobs, &std::shared_future<void>::get);
  });
}

}  // namespace nybble
