#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/tensor.h"

namespace nybble {

class Crew;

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

  Transport(int rank, int size, std::shared_ptr<Crew> crew = nullptr)
      : rank_(rank), size_(size), crew_(std::move(crew)) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// Null unless the ranks are processes.
  const std::shared_ptr<Crew>& crew() const { return crew_; }

  /// The ranks, this one among them, whose tensors lie in the same memory.
  int sharers() const { return sharers_; }
  void set_sharers(int ranks) { sharers_ = ranks; }

  /// For people: "NCCL 2.28.9".
  virtual std::string description() const = 0;

  /// Starts after the back end's earlier calls. The caller keeps the tensors until it has finished.
  virtual Finish start(const Exchange& exchange) = 0;

  /// The terms added in f32 in their order and rounded once, if it has one kernel for that.
  virtual Tensor add_in_order(std::span<const Tensor> /*terms*/) { return {}; }

 private:
  int rank_;
  int size_;
  int sharers_ = 1;
  std::shared_ptr<Crew> crew_;
};

}  // namespace nybble
