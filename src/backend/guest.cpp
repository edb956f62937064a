#include "backend/guest.h"

namespace nybble {

// With CUDA, these are in cuda/guest.cpp.
#ifndef NYBBLE_WITH_CUDA

std::unique_ptr<GpuGuest> make_gpu_guest(Backend& /*backend*/) {
  fail("nybble was built without CUDA");
}

int gpu_count() {
  return 0;
}

#endif

}  // namespace nybble
