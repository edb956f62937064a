#pragma once

#include "backend/cuda/launch.cuh"

namespace nybble::cuda {

/// Blocks that share one piece of work and read each other's shared memory: a Hopper cluster, or by
/// default a block alone. A block may not end while another can still read it.
struct Team {
  int size = 1;
  int rank = 0;

  __device__ static Team of_cluster() {
#if __CUDA_ARCH__ >= 900
    return {static_cast<int>(__clusterSizeInBlocks()),
            static_cast<int>(__clusterRelativeBlockRank())};
#else
    return {};
#endif
  }

  __device__ void synchronize() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      return;
    }
#endif
    __syncthreads();
  }

  /// A member's copy of the shared variable `own`.
  template <typename T>
  __device__ T read(const T& own, [[maybe_unused]] int member) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      return *static_cast<const T*>(__cluster_map_shared_rank(&own, member));
    }
#endif
    return own;
  }

  /// From a value for each block, gives lane l that of member l, or zero. All threads must call it.
  template <typename T>
  __device__ T gather(T value) const {
    __shared__ T offered;
    if (threadIdx.x == 0) {
      offered = value;
    }
    synchronize();
    const T gathered = lane_index() < size ? read(offered, lane_index()) : T{0};
    synchronize();
    return gathered;
  }
};

}  // namespace nybble::cuda
