#pragma once

#include <array>

namespace nybble {

/// A file descriptor that an event loop can wait on: it is readable from `ring` until `clear`.
/// Callers take turns.
class Doorbell {
 public:
  Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  ~Doorbell();

  int descriptor() const { return pipe_[0]; }
  void ring();
  void clear();

 private:
  std::array<int, 2> pipe_{};
  bool rung_ = false;
};

}  // namespace nybble
