#pragma once

// How Hopper's warps hand shared memory to each other and to the copy engine.

#include <cuda.h>

#include "backend/cuda/mma.cuh"

namespace nybble::cuda::hopper {

/// Four consecutive warps, which issue wgmma together.
constexpr int kGroupThreads = 4 * kWarp;

/// A value that all lanes hold, in a form that tells the compiler so.
__device__ inline int uniform(int value) {
  return __shfl_sync(kAllLanes, value, 0);
}

/// True in one lane of a converged warp.
__device__ inline bool elected() {
  uint32_t chosen = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

/// Eight bytes of shared memory. A phase ends when all its arrivals and expected bytes are in.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  __device__ Barrier operator+(int count) const { return {address + count * kBytes}; }

  /// Follow with publish_to_async_units() and a barrier of the block.
  __device__ void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  /// One arrival for the warp, whose lanes must all be done with what the barrier guards.
  __device__ void arrive_as_warp() const {
    if (lane_index() == 0) {
      arrive();
    }
  }

  /// Arrives, and makes the phase also wait for `bytes` from the copy engine.
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's copy_async calls so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  /// Whether wait() would return at once. The answer takes a while, so it pays to ask early.
  __device__ bool has_ended(uint32_t parity) const {
    uint32_t ended = 0;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address), "r"(parity)
        : "memory");
    return ended != 0;
  }

  /// Like wait(), which is quicker to wake but takes turns from the warps that have work.
  __device__ void sleep_until_end(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, "
        "1000000;"
        "  @!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  /// Waits for the end of the phase of this parity. On a new barrier, parity one has ended.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Lets wgmma and the copy engine see this thread's ordinary writes to shared memory.
__device__ inline void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A barrier among `threads` threads. Name zero is __syncthreads's.
__device__ inline void synchronize_some(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// A gathering thread's last act.
__device__ inline void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Has the copy engine bring the box of a three-dimensional map that starts at (x, y, z).
__device__ inline void copy_box(uint32_t to, const CUtensorMap& map, int x, int y, int z,
                                Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(landed.address)
      : "memory");
}

/// A whole group gives up its registers beyond `kCount` a thread, or takes that many.
template <int kCount>
__device__ void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace nybble::cuda::hopper
