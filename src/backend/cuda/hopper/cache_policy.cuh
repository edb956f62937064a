#pragma once

#include "backend/cuda/hopper/barrier.cuh"

namespace nybble::cuda::hopper {

/// How L2 treats what the copy engine reads, and the copies that say so.
class CachePolicy {
 public:
  /// Bytes that are `read_once` are evicted first, which leaves code and activations in place.
  __device__ explicit CachePolicy(bool read_once) {
    // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare assembly text.
    if (read_once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(bits_));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(bits_));
    }
  }

  /// Brings contiguous bytes, a multiple of 16.
  __device__ void copy_bulk(uint32_t to, const void* from, int bytes, Barrier landed) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(landed.address), "l"(bits_)
        : "memory");
  }

  __device__ void copy_box(uint32_t to, const CUtensorMap& map, int x, int y, int z,
                           Barrier landed) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(landed.address), "l"(bits_)
        : "memory");
  }

 private:
  uint64_t bits_ = 0;
};

}  // namespace nybble::cuda::hopper
