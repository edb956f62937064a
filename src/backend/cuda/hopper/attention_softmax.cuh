#pragma once

// The arithmetic that fixes the bits of attention on Hopper, for large and small batches alike.
//
// A tile's weights are 2^(score - peak), where the peak is the tile's own largest score, rounded
// up to a whole number. So all tiles can be weighed at once, and bringing them to a common peak
// multiplies by powers of two, which adds no error. Weighted values are summed in the list's order.
//
// A thread has part of two rows, eight apart, as in a Square.

#include <numbers>

#include "backend/cuda/hopper/attention_tiles.cuh"

namespace nybble::cuda::hopper {

/// A row's softmax over some keys.
struct alignas(16) Mass {
  float peak = -1e30F;    ///< finite, so that a row with no keys yet needs no special case
  float sum = 0;          ///< of the weights, for the logarithm
  float rounded_sum = 0;  ///< of the weights in bf16, so that those that are used add up to one
};

/// Turns the dot products of an item with a tile into weights.
class TileSoftmax {
 public:
  /// Hides all but the first `keys`.
  __device__ TileSoftmax(float (&dots)[kTile / 2], int keys, float scale)
      : dots_(dots), scale_(scale * kLog2E) {
    if (keys < kTile) {
      unrolled<kPanelSteps, Square::kSize>([&](int step, int i) {
        float& dot = dots[Square::kSize * step + i];
        dot = 16 * step + Square::col(i) < keys ? dot : -INFINITY;
      });
    }
    unrolled<2>([&](int row) {
      float even = dots[2 * row];
      float odd = dots[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < kTile / 2; i += 4) {
        even = fmaxf(even, dots[i]);
        odd = fmaxf(odd, dots[i + 1]);
      }
      float largest = fmaxf(even, odd);
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      own_[row].peak = ceilf(__fmul_rn(largest, scale_));
    });
  }

  __device__ float peak(int row) const { return own_[row].peak; }

  /// The weights of 16 keys. Call it for each step in turn.
  __device__ Fragment weigh(int step) {
    Fragment weights;
    unrolled<4>([&](int i) {
      Mass& mass = own_[i % 2];
      const float* pair = dots_ + Square::kSize * step + 2 * i;
      const float low = power_of_two(__fmaf_rn(pair[0], scale_, -mass.peak));
      const float high = power_of_two(__fmaf_rn(pair[1], scale_, -mass.peak));
      weights[i] = round_pair(low, high);
      const float rounded = __fadd_rn(half_of(weights[i], 0), half_of(weights[i], 1));
      mass.sum = __fadd_rn(mass.sum, __fadd_rn(low, high));
      mass.rounded_sum = __fadd_rn(mass.rounded_sum, rounded);
    });
    return weights;
  }

  /// After the last step.
  __device__ Mass mass(int row) const {
    return {own_[row].peak, row_sum(own_[row].sum), row_sum(own_[row].rounded_sum)};
  }

 private:
  __device__ static float row_sum(float own) {
    const float pair = __fadd_rn(own, __shfl_xor_sync(kAllLanes, own, 1));
    return __fadd_rn(pair, __shfl_xor_sync(kAllLanes, pair, 2));
  }

  const float* dots_;
  float scale_;
  Mass own_[2];
};

/// The softmax over a list's tiles so far.
class ListSoftmax {
 public:
  /// Starts on a tile with these peaks. Returns what the rows' earlier sums are multiplied by.
  __device__ float2 open_tile(float first_peak, float second_peak) {
    unrolled<2>([&](int row) {
      const float tile_peak = row == 0 ? first_peak : second_peak;
      const float peak = fmaxf(total_[row].peak, tile_peak);
      earlier_[row] = power_of_two(__fsub_rn(total_[row].peak, peak));
      later_[row] = power_of_two(__fsub_rn(tile_peak, peak));
      total_[row].peak = peak;
    });
    return {earlier_[0], earlier_[1]};
  }

  /// Brings the open tile's weights to the list's peak.
  __device__ Fragment fit(Fragment weights) const {
    unrolled<4>([&](int i) {
      const uint32_t factor = round_pair(later_[i % 2], later_[i % 2]);
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(weights[i]) : "r"(factor));
    });
    return weights;
  }

  __device__ void close_tile(const Mass& first, const Mass& second) {
    unrolled<2>([&](int row) {
      const Mass& tile = row == 0 ? first : second;
      const auto add = [&](float& total, float part) {
        total = __fmaf_rn(total, earlier_[row], __fmul_rn(part, later_[row]));
      };
      add(total_[row].sum, tile.sum);
      add(total_[row].rounded_sum, tile.rounded_sum);
    });
  }

  /// What the rows' sums are multiplied by in the end.
  __device__ float2 normalizers() const {
    return {__frcp_rn(total_[0].rounded_sum), __frcp_rn(total_[1].rounded_sum)};
  }

  /// Writes the figures of the warp's 16 rows.
  __device__ void write_log_sum_exp(float* rows) const {
    if (lane_index() % 4 == 0) {
      unrolled<2>([&](int row) {
        rows[Square::row(2 * row)] =
            __fmaf_rn(total_[row].peak, std::numbers::ln2_v<float>, logf(total_[row].sum));
      });
    }
  }

 private:
  Mass total_[2];
  float earlier_[2];
  float later_[2];
};

template <int kCount>
__device__ void scale_rows(float (&sums)[kCount], float2 factors) {
  unrolled<kCount>(
      [&](int i) { sums[i] = __fmul_rn(sums[i], i / 2 % 2 == 0 ? factors.x : factors.y); });
}

}  // namespace nybble::cuda::hopper
