#pragma once

// Work that can fail on one rank alone, such as reading or writing a file. Every rank goes on to
// the end, so that none waits for one that has left, and then all fail with the same message.

#include <functional>
#include <string>
#include <vector>

#include "comm/communicator.h"

namespace nybble {

class JointWork {
 public:
  explicit JointWork(Communicator ranks) : ranks_(std::move(ranks)) {}

  /// Runs `step` unless an earlier one has failed. A rank that is alone fails at once.
  void attempt(const std::function<void()>& step);
  /// Fails with the message of the lowest rank that has one.
  void finish() const;

 private:
  Communicator ranks_;
  std::string error_;
};

using ValuesAt = std::function<std::vector<float>(size_t index)>;

/// Every rank calls gather(0) to gather(count - 1). Rank 0 does so through `write`, which must ask
/// for them in that order.
void write_gathered(const Communicator& ranks, size_t count, const ValuesAt& gather,
                    const std::function<void(const ValuesAt&)>& write);

}  // namespace nybble
