#pragma once

// Exact selection without sorting, for top-k and top-p.

#include "backend/cuda/reduce.cuh"
#include "backend/cuda/team.cuh"

namespace nybble::cuda {

using Amount = unsigned long long;

/// An integer that orders as `value` does, with -0 equal to 0 and NaN equal to minus infinity.
/// It is never below 2^23 - 1.
__device__ inline uint32_t rank_of(float value) {
  const uint32_t bits = __float_as_uint(value == 0 ? 0 : fmaxf(value, -INFINITY));
  return (bits & 0x80000000U) != 0 ? ~bits : bits | 0x80000000U;
}

/// One integer that is larger for a higher rank, and among equal ranks for a lower index.
__device__ inline Amount ranked_index(uint32_t rank, int index) {
  return Amount{rank} << 32 | ~static_cast<uint32_t>(index);
}

__device__ inline int index_in(Amount ranked) {
  return static_cast<int>(~static_cast<uint32_t>(ranked));
}

/// Calls body(i, values[i]) for this thread's share of `range`, among `threads` threads of which
/// it is number `own`. Several loads are in flight at once.
template <typename Body>
__device__ void for_own_values(const float* values, Range range, int own, int threads,
                               const Body& body) {
  for (int first = range.begin + own; first < range.end; first += kPack * threads) {
    const Pack pack = make_pack(
        [&](int i) { return first + i * threads < range.end ? values[first + i * threads] : 0; });
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (first + i * threads < range.end) {
        body(first + i * threads, pack[i]);
      }
    }
  }
}

constexpr int kThresholdThreads = 1024;

struct Threshold {
  uint32_t rank;
  Amount shortfall;  ///< what values of exactly that rank must add to those above it
};

/// The highest rank at which the amounts of the values at or above it reach `target`, which is
/// from one to their total. A team's blocks of kThresholdThreads call it, each with its share of
/// the values. It fixes the rank 11 bits at a time, from a histogram of integers, whose sums do not
/// depend on the order of additions.
template <typename AmountOf>
__device__ Threshold find_threshold(const float* values, int count, Amount target,
                                    const AmountOf& amount_of, Team team = {}) {
  constexpr int kBins = 2 * kThresholdThreads;
  // In halves, because shared memory has no native 64-bit addition.
  __shared__ uint32_t low[kBins];
  __shared__ uint32_t high[kBins];
  __shared__ Threshold narrowed;

  Threshold found{0, target};
  uint32_t known = 0;
#pragma unroll 1
  for (int shift = 22; shift >= 0; shift -= 11) {
    for (int bin = threadIdx.x; bin < kBins; bin += kThresholdThreads) {
      low[bin] = 0;
      high[bin] = 0;
    }
    __syncthreads();
    for_own_values(values, {0, count}, threadIdx.x, kThresholdThreads, [&](int, float value) {
      const uint32_t rank = rank_of(value);
      if ((rank & known) == found.rank) {
        const int bin = (rank >> shift) % kBins;
        const Amount amount = amount_of(value);
        if (amount == 0) {
          return;
        }
        const auto part = static_cast<uint32_t>(amount);
        const uint32_t carry = (Amount{atomicAdd(&low[bin], part)} + amount) >> 32;
        if (carry != 0) {
          atomicAdd(&high[bin], carry);
        }
      }
    });
    team.synchronize();

    // Each thread takes two bins, from the top down.
    const int top = kBins - 1 - 2 * threadIdx.x;
    Amount amounts[2] = {};
#pragma unroll 4
    for (int member = 0; member < team.size; ++member) {
      for (int i = 0; i < 2; ++i) {
        amounts[i] +=
            Amount{team.read(high[top - i], member)} << 32 | team.read(low[top - i], member);
      }
    }
    const Amount own = amounts[0] + amounts[1];
    Amount above = sum_of_earlier_warps(own) + sum_of_earlier_lanes(own);
    for (int i = 0; i < 2; ++i) {
      if (above < found.shortfall && found.shortfall <= above + amounts[i]) {
        narrowed = {found.rank | static_cast<uint32_t>(top - i) << shift, found.shortfall - above};
      }
      above += amounts[i];
    }
    team.synchronize();
    found = narrowed;
    known = ~0U << shift;
  }
  return found;
}

}  // namespace nybble::cuda
