#include "engine/doorbell.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace nybble {

Doorbell::Doorbell() {
  if (pipe(pipe_.data()) != 0) {
    fail("cannot open a pipe: ", std::strerror(errno));
  }
  for (const int end : pipe_) {
    fcntl(end, F_SETFD, FD_CLOEXEC);
    fcntl(end, F_SETFL, O_NONBLOCK);
  }
}

Doorbell::~Doorbell() {
  for (const int end : pipe_) {
    close(end);
  }
}

void Doorbell::ring() {
  const char byte = 0;
  rung_ = rung_ || write(pipe_[1], &byte, 1) == 1;
}

void Doorbell::clear() {
  char byte = 0;
  rung_ = rung_ && read(pipe_[0], &byte, 1) != 1;
}

}  // namespace nybble
