#pragma once

// Starting kernels, and the names that all of them use.

#include <cuda_bf16.h>

#include <cstdint>

#include "backend/cuda/device.h"
#include "core/error.h"

namespace nybble::cuda {

using bf16 = __nv_bfloat16;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ inline int lane_index() {
  return static_cast<int>(threadIdx.x % kWarp);
}

__device__ inline int warp_index() {
  return static_cast<int>(threadIdx.x / kWarp);
}

/// How many pieces of `size` cover `count`.
constexpr int pieces(int count, int size) {
  return (count + size - 1) / size;
}

/// The elements of an activation, or null for an absent tensor.
inline bf16* activations(const Tensor& tensor) {
  require(!tensor || tensor.dtype() == DType::bf16, "activations on cuda must be bf16, not ",
          tensor.dtype());
  return tensor.data<bf16>();
}

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
  int threads = 256;
  int shared_bytes = 0;
};

/// Queues a kernel, unless the grid is empty.
template <typename... Parameters, typename... Arguments>
void launch(const Device& device, void (*kernel)(Parameters...), const Grid& grid,
            const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) {
    return;
  }
  require(grid.x <= INT32_MAX, "too much work for one CUDA kernel: ", grid.x, " blocks");
  // Blocks get 48 KiB without asking, and that includes what the kernel declares itself.
  if (grid.shared_bytes > 32 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_bytes),
          "reserve shared memory");
  }
  const dim3 blocks(grid.x, grid.y, grid.z);
  kernel<<<blocks, grid.threads, grid.shared_bytes, device.stream()>>>(arguments...);
  check(cudaGetLastError(), "start a kernel");
}

template <typename Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) {
    body(index);
  }
}

/// Calls body(index) below `count`, a thread each.
template <typename Body>
void for_each(const Device& device, int64_t count, const Body& body) {
  launch(device, for_each_kernel<Body>, {.x = ceil_div(count, Grid{}.threads)}, count, body);
}

}  // namespace nybble::cuda
