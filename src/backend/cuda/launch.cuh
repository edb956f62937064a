#pragma once

// Starting kernels, and the names that all of them use.

#include <cuda_bf16.h>

#include <cstdint>
#include <numbers>

#include "backend/cuda/device.h"
#include "core/error.h"

namespace nybble::cuda {

using bf16 = __nv_bfloat16;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;
constexpr float kLog2E = std::numbers::log2e_v<float>;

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

/// Calls body(i) for every i below `kCount`, unrolled so that arrays stay in registers.
template <int kCount, typename Body>
__device__ __forceinline__ void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    body(i);
  }
}

/// Calls body(i, j) likewise.
template <int kOuter, int kInner, typename Body>
__device__ __forceinline__ void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kOuter * kInner; ++i) {
    body(i / kInner, i % kInner);
  }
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
  int cluster = 1;  ///< blocks along x that run together; more than one needs Hopper
  /// On Hopper the kernel may start while the one before it runs, so it must call await_inputs().
  bool starts_early = false;
};

/// Waits for all earlier kernels, and then lets the next one start. A kernel that starts early
/// writes no device memory before this, and reads only frozen weights; some thread must call it.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// The same for a brief kernel, which lets the next one start before it waits: so a product fetches
/// its weights during all of the brief kernels before it.
__device__ inline void await_inputs_briefly() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Asks for a line to be brought into L2. It reads nothing, so it may come before the wait.
__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A brief kernel's grid, with a thread for each of `count` items.
Grid thread_each(int64_t count);

/// Never lowers a kernel's limit, since a graph may hold a launch that needs more.
void allow_shared_bytes(const void* kernel, int bytes);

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
    allow_shared_bytes(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{.gridDim = dim3(grid.x, grid.y, grid.z),
                            .blockDim = dim3(grid.threads),
                            .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                            .stream = device.stream(),
                            .attrs = attributes};
  if (grid.starts_early && device.early_starts()) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "start a kernel");
}

template <typename Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  await_inputs_briefly();
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) {
    body(index);
  }
}

/// Calls body(index) below `count`, a thread each.
template <typename Body>
void for_each(const Device& device, int64_t count, const Body& body) {
  launch(device, for_each_kernel<Body>, thread_each(count), count, body);
}

}  // namespace nybble::cuda
