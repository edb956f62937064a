#include "comm/joint_work.h"

#include "core/error.h"

namespace nybble {

void JointWork::attempt(const std::function<void()>& step) {
  if (ranks_.size() == 1) {
    step();
  } else if (error_.empty()) {
    try {
      step();
    } catch (const std::exception& error) {
      error_ = error.what();
    }
  }
}

void JointWork::finish() const {
  for (const std::string& error : ranks_.all_gather_bytes(error_)) {
    require(error.empty(), error);
  }
}

void write_gathered(const Communicator& ranks, size_t count, const ValuesAt& gather,
                    const std::function<void(const ValuesAt&)>& write) {
  size_t next = 0;
  const auto in_order = [&](size_t index) {
    require(index == next, "tensor ", index, " was asked for before tensor ", next);
    return gather(next++);
  };
  JointWork work(ranks);
  if (ranks.rank() == 0) {
    work.attempt([&] { write(in_order); });
  }
  while (next < count) {
    gather(next++);
  }
  work.finish();
}

}  // namespace nybble
