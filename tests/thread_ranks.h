#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "backend/devices.h"
#include "comm/communicator.h"
#include "comm/transport.h"

namespace nybble {

/// The messages between ranks that are threads of one process.
class Mailboxes {
 public:
  explicit Mailboxes(int ranks) : running_(ranks) {}

  void post(int from, int to, std::string bytes) {
    const std::scoped_lock lock(mutex_);
    boxes_[{from, to}].posted.push_back(std::move(bytes));
    wake();
  }

  /// The place in line of the next message that `to` expects from `from`.
  size_t expect(int from, int to) {
    const std::scoped_lock lock(mutex_);
    return boxes_[{from, to}].expected++;
  }

  /// Fails, in place of hanging, if every rank that is still running waits.
  std::string collect(int from, int to, size_t place) {
    std::unique_lock lock(mutex_);
    std::deque<std::string>& posted = boxes_[{from, to}].posted;
    while (posted.size() <= place) {
      require(waiting_ + 1 < running_, "deadlock: rank ", to, " waits for rank ", from);
      ++waiting_;
      changed_.wait(lock, [&, seen = changes_] { return changes_ != seen; });
    }
    return std::move(posted[place]);
  }

  void leave() {
    const std::scoped_lock lock(mutex_);
    --running_;
    wake();
  }

 private:
  struct Box {
    std::deque<std::string> posted;
    size_t expected = 0;
  };

  void wake() {
    waiting_ = 0;
    ++changes_;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, Box> boxes_;
  int running_;
  int waiting_ = 0;
  int64_t changes_ = 0;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(int rank, int size, Mailboxes& mail, Backend& backend)
      : Transport(rank, size), mail_(mail), backend_(backend) {}

  std::string description() const override { return "threads"; }

  Finish start(const Exchange& exchange) override {
    for (const auto& [peer, tensor] : exchange.sends) {
      std::string bytes(tensor.bytes(), '\0');
      backend_.read(tensor, bytes.data());
      mail_.post(rank(), peer, std::move(bytes));
    }
    std::vector<std::pair<Message, size_t>> expected;
    expected.reserve(exchange.receives.size());
    for (const Message& message : exchange.receives) {
      expected.emplace_back(message, mail_.expect(message.peer, rank()));
    }
    return [this, expected] {
      for (const auto& [message, place] : expected) {
        const std::string bytes = mail_.collect(message.peer, rank(), place);
        require(std::ssize(bytes) == message.tensor.bytes(), "rank ", rank(), " expects ",
                message.tensor.shape(), " of ", message.tensor.dtype(), " from rank ", message.peer,
                ", which sent ", bytes.size(), " bytes");
        backend_.write(bytes.data(), message.tensor);
      }
    };
  }

 private:
  Mailboxes& mail_;
  Backend& backend_;
};

/// Runs `work` on `size` threads, each a rank with a back end of its own, `world.backend()`.
/// Throws what the first of them to fail threw.
inline void run_ranks(int size, const std::function<void(const Communicator& world)>& work,
                      DeviceOptions device = {.device = "cpu"}) {
  device.cpu.threads = 1;
  device.cuda.launches = CudaLaunches::early;  // messages pass through the host, as no graph's can
  Mailboxes mail(size);
  std::once_flag failed;
  std::exception_ptr failure;
  const auto run = [&](int rank) {
    try {
      const std::shared_ptr<Backend> backend = open_backend(device);
      work(Communicator(std::make_shared<ThreadTransport>(rank, size, mail, *backend), backend));
    } catch (...) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
    mail.leave();
  };
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back(run, rank);
  }
  threads.clear();
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace nybble
