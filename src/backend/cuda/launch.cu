#include "backend/cuda/launch.cuh"

namespace nybble::cuda {

Grid thread_each(int64_t count) {
  return {.x = ceil_div(count, Grid{}.threads), .starts_early = true};
}

}  // namespace nybble::cuda
