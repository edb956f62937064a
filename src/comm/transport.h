#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace nybble {

/// A tensor to or from another rank. It is never empty.
struct Message {
  int peer = 0;
  Tensor tensor;
};

/// Messages that travel at once, so that no order among them can deadlock.
struct Exchange {
  std::vector<Message> sends;
  std::vector<Message> receives;
  bool overlapped = false;  ///< other work is queued before it is finished
};

/// Moves tensors between the ranks of a job. Between two ranks, messages arrive in the order in
/// which they were started. Every collective is made of exchanges: see communicator.h.
class Transport {
 public:
  /// Once it returns, the back end's later calls see what was received.
  using Finish = std::function<void()>;

  Transport(int rank, int size) : rank_(rank), size_(size) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// For people: "NCCL 2.28.9".
  virtual std::string description() const = 0;

  /// Starts after the back end's earlier calls. The caller keeps the tensors until it has finished.
  virtual Finish start(const Exchange& exchange) = 0;

 private:
  int rank_;
  int size_;
};

}  // namespace nybble
