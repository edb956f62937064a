#include "backend/cuda/launch.cuh"

namespace nybble::cuda {

Grid thread_each(int64_t count) {
  return {.x = ceil_div(count, Grid{}.threads), .starts_early = true};
}

void allow_shared_bytes(const void* kernel, int bytes) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "describe a kernel");
  if (attributes.maxDynamicSharedSizeBytes < bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "reserve shared memory");
  }
}

}  // namespace nybble::cuda
