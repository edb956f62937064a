#pragma once

// Sums and maxima in a fixed order: over a warp, over a block, and down a matrix's columns.

#include <algorithm>

#include "backend/cuda/kernels.h"
#include "backend/cuda/pack.cuh"

namespace nybble::cuda {

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

/// Combines each aligned run of `kLanes` lanes. All of them get the result.
template <int kLanes = kWarp, typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// The sum over the lanes before this one.
template <typename T>
__device__ T sum_of_earlier_lanes(T value) {
  T through = value;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_index() >= distance) {
      through += earlier;
    }
  }
  return through - value;
}

/// Combines one value a warp, from the first `warps` warps, after `start`. The block must call it.
template <typename T, typename Combine>
__device__ T combine_warps(T start, T value, int warps, Combine combine) {
  __shared__ T values[kWarp];
  __syncthreads();
  if (lane_index() == 0) {
    values[warp_index()] = value;
  }
  __syncthreads();
  for (int warp = 0; warp < warps; ++warp) {
    start = combine(start, values[warp]);
  }
  return start;
}

template <typename T>
__device__ T block_sum(T value) {
  return combine_warps(T{0}, warp_reduce(value, Plus{}), blockDim.x / kWarp, Plus{});
}

template <typename T>
__device__ T block_max(T value) {
  value = warp_reduce(value, Larger{});
  return combine_warps(value, value, blockDim.x / kWarp, Larger{});
}

/// The sum over all threads of the warps before this one.
template <typename T>
__device__ T sum_of_earlier_warps(T value) {
  return combine_warps(T{0}, warp_reduce(value, Plus{}), warp_index(), Plus{});
}

/// How many lanes before this one are set in `ballot`.
__device__ inline int earlier_votes(unsigned ballot) {
  return __popc(ballot & ((1U << lane_index()) - 1));
}

struct Range {
  int begin;
  int end;
};

/// Cuts `whole` into a consecutive share for each warp of the block.
__device__ inline Range share_of_warp(Range whole, int warp) {
  const int share = pieces(whole.end - whole.begin, static_cast<int>(blockDim.x) / kWarp);
  const int begin = min(whole.begin + warp * share, whole.end);
  return {begin, min(begin + share, whole.end)};
}

/// A block takes 32 columns of one part of the rows, and its warps take those rows in turn.
template <typename Element>
__global__ void column_sums_kernel(Shape shape, Element element, float* partials) {
  constexpr int kWarps = Grid{}.threads / kWarp;
  __shared__ float sums[kWarps][kWarp];
  const int64_t col = int64_t{blockIdx.x} * kWarp + lane_index();
  float sum = 0;
  if (col < shape.cols) {
    for (int64_t row = blockIdx.y * kWarps + warp_index(); row < shape.rows;
         row += gridDim.y * kWarps) {
      sum += element(row, col);
    }
  }
  sums[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() == 0 && col < shape.cols) {
    for (int warp = 1; warp < kWarps; ++warp) {
      sum += sums[warp][lane_index()];
    }
    partials[blockIdx.y * shape.cols + col] = sum;
  }
}

/// Adds to each element of the f32 row `sums` the sum of element(row, col) down its column.
template <typename Element>
void add_column_sums(const Device& device, Shape shape, const Element& element,
                     const Tensor& sums) {
  const int64_t parts = std::min<int64_t>(ceil_div(shape.rows, 64), 64);
  const Tensor partials = device.arena().temporary(DType::f32, {parts, shape.cols});
  launch(device, column_sums_kernel<Element>, {.x = ceil_div(shape.cols, kWarp), .y = parts}, shape,
         element, partials.data<float>());
  add_rows(device, partials, sums);
}

}  // namespace nybble::cuda
