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

/// The lane in whose mass `point` lies, which then counts from the start of that mass.
__device__ inline int locate(Amount mass, Amount& point) {
  const Amount before = sum_of_earlier_lanes(mass);
  const int lane = __ffs(__ballot_sync(kAllLanes, point < before + mass)) - 1;
  point -= __shfl_sync(kAllLanes, before, lane);
  return lane;
}

constexpr int kThresholdThreads = 1024;

struct Threshold {
  uint32_t rank;
  Amount shortfall;  ///< what values of exactly that rank must add to those above it
};

/// Amounts by 11 bits of rank, in shared memory, from the highest ranks down.
class Histogram {
 public:
  static constexpr int kBits = 11;
  static constexpr int kBins = 1 << kBits;
  static_assert(kBins == 2 * kThresholdThreads && kThresholdThreads == kWarp * kWarp);

  __device__ void clear() {
    low_[threadIdx.x] = {};
    high_[threadIdx.x] = {};
  }

  __device__ void add(uint32_t digit, Amount amount) {
    const uint32_t bin = kBins - 1 - digit;
    const auto part = static_cast<uint32_t>(amount);
    const uint32_t carry =
        (Amount{atomicAdd(reinterpret_cast<uint32_t*>(low_) + bin, part)} + amount) >> 32;
    if (carry != 0) {
      atomicAdd(reinterpret_cast<uint32_t*>(high_) + bin, carry);
    }
  }

  /// Each warp totals its 64 bins.
  __device__ void summarize() {
    const Pair own = pair(static_cast<int>(threadIdx.x), {}, 0);
    const Amount total = warp_reduce(own.first + own.second, Plus{});
    if (lane_index() == 0) {
      totals_[warp_index()] = total;
    }
  }

  /// One warp finds the digit in whose amount, over the team's histograms, `point` lies.
  __device__ uint32_t find(Amount& point, Team team) const {
    Amount total = 0;
#pragma unroll 4
    for (int member = 0; member < team.size; ++member) {
      total += team.read(totals_[lane_index()], member);
    }
    const int first_pair = locate(total, point) * kWarp;

    Pair sums{};
#pragma unroll 4
    for (int member = 0; member < team.size; ++member) {
      const Pair more = pair(first_pair + lane_index(), team, member);
      sums = {sums.first + more.first, sums.second + more.second};
    }
    const int lane = locate(sums.first + sums.second, point);
    const Amount first = __shfl_sync(kAllLanes, sums.first, lane);
    const bool second = point >= first;
    point -= second ? first : 0;
    return kBins - 1 - (2 * (first_pair + lane) + (second ? 1 : 0));
  }

 private:
  struct Pair {
    Amount first;
    Amount second;
  };

  __device__ Pair pair(int index, Team team, int member) const {
    const uint2 low = team.read(low_[index], member);
    const uint2 high = team.read(high_[index], member);
    return {Amount{high.x} << 32 | low.x, Amount{high.y} << 32 | low.y};
  }

  // In halves, because shared memory has no native 64-bit addition.
  uint2 low_[kBins / 2];
  uint2 high_[kBins / 2];
  Amount totals_[kWarp];
};

/// The highest rank at which the amounts of the values at or above it reach `target`, which is
/// from one to their total. A team's blocks of kThresholdThreads call it, each with its share of
/// the values. It fixes the rank 11 bits at a time, from a histogram of integers, whose sums do not
/// depend on the order of additions.
template <typename AmountOf>
__device__ Threshold find_threshold(const float* values, int count, Amount target,
                                    const AmountOf& amount_of, Team team = {}) {
  __shared__ Histogram histogram;
  __shared__ Threshold narrowed;

  Threshold found{0, target};
  uint32_t known = 0;
#pragma unroll 1
  for (int shift = 2 * Histogram::kBits; shift >= 0; shift -= Histogram::kBits) {
    histogram.clear();
    __syncthreads();
    for_own_values(values, {0, count}, threadIdx.x, kThresholdThreads, [&](int, float value) {
      const uint32_t rank = rank_of(value);
      const Amount amount = (rank & known) == found.rank ? amount_of(value) : 0;
      if (amount != 0) {
        histogram.add((rank >> shift) % Histogram::kBins, amount);
      }
    });
    __syncthreads();
    histogram.summarize();
    team.synchronize();
    if (warp_index() == 0) {
      Amount point = found.shortfall - 1;
      const uint32_t digit = histogram.find(point, team);
      if (lane_index() == 0) {
        narrowed = {found.rank | digit << shift, point + 1};
      }
    }
    team.synchronize();
    found = narrowed;
    known = ~0U << shift;
  }
  return found;
}

}  // namespace nybble::cuda
