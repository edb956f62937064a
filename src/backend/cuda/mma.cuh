#pragma once

// The sm_80 instructions behind every tensor-core kernel: asynchronous copies to shared memory,
// fragment loads from it, and the bf16 matrix product.
//
// A "tile" is any type whose at(row, byte) gives a shared-memory address. Rows and columns passed
// to the fragment loads count bf16 elements.

#include "backend/cuda/launch.cuh"

namespace nybble::cuda {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T>
__device__ T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

/// The address of the block's dynamic shared memory.
__device__ inline uint32_t dynamic_shared() {
  extern __shared__ __align__(128) uint8_t dynamic_shared_bytes[];
  return shared_address(dynamic_shared_bytes);
}

/// Starts copying 4 or 16 aligned bytes. If not `present`, reads nothing and writes zeros.
template <int kBytes>
__device__ void copy_async(uint32_t to, const void* from, bool present) {
  const int size = present ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(size));
  } else {
    static_assert(kBytes == 4);
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(size));
  }
}

/// Closes a group of copies, which may be empty.
__device__ inline void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for the whole block's copies, but for its `kPending` latest groups.
template <int kPending = 0>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncthreads();
}

/// A lane's share of four 8 x 8 matrices of 16-bit elements.
struct Fragment {
  uint32_t words[4];

  __device__ uint32_t& operator[](int i) { return words[i]; }
  __device__ uint32_t operator[](int i) const { return words[i]; }
};

/// Lanes 8i to 8i + 7 give the row addresses of matrix i. Lane l receives elements 2 (l % 4) and
/// the next of row l / 4, of each matrix or of its transpose.
template <bool kTransposed>
__device__ Fragment load_matrices(uint32_t address) {
  Fragment f;
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not read assembly
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address));
  }
  return f;
}

/// The quarters of the 16 x 16 square at (row, col), going down first.
template <typename Tile>
__device__ uint32_t quarters_down(const Tile& tile, int row, int col) {
  return tile.at(row + lane_index() % 16, 2 * col + lane_index() / 16 * 16);
}

/// The same, going across first.
template <typename Tile>
__device__ uint32_t quarters_across(const Tile& tile, int row, int col) {
  const int lane = lane_index();
  return tile.at(row + lane % 8 + lane / 16 * 8, 2 * col + lane / 8 % 2 * 16);
}

/// A product's left operand, from a tile whose rows are the result's rows.
template <typename Tile>
__device__ Fragment left_by_rows(const Tile& tile, int row, int col) {
  return load_matrices<false>(quarters_down(tile, row, col));
}

/// A left operand, from a tile whose columns are the result's rows.
template <typename Tile>
__device__ Fragment left_by_columns(const Tile& tile, int row, int col) {
  return load_matrices<true>(quarters_across(tile, row, col));
}

/// A right operand, from a tile whose rows are the result's columns.
template <typename Tile>
__device__ Fragment right_by_rows(const Tile& tile, int row, int col) {
  return load_matrices<false>(quarters_across(tile, row, col));
}

/// A right operand, from a tile whose columns are the result's columns.
template <typename Tile>
__device__ Fragment right_by_columns(const Tile& tile, int row, int col) {
  return load_matrices<true>(quarters_down(tile, row, col));
}

/// Adds a 16 x 16 by 16 x 8 product to four sums a lane.
__device__ inline void multiply_add(float* sums, const Fragment& left, uint32_t right_low,
                                    uint32_t right_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

/// A lane's share of a 16 x 16 square of f32 sums. Elements 2i and 2i + 1 are neighbours in a row.
struct Square {
  static constexpr int kSize = 8;
  float values[kSize];

  __device__ static int row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
  __device__ static int col(int i) { return lane_index() % 4 * 2 + i % 2 + i / 4 * 8; }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ void add_product(const Fragment& left, const Fragment& right) {
    multiply_add(values, left, right[0], right[1]);
    multiply_add(values + 4, left, right[2], right[3]);
  }
};

/// Two values rounded to bf16, the first in the low half.
__device__ inline uint32_t round_pair(float low, float high) {
  uint32_t word = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

/// The first or the second value of such a pair.
__device__ inline float half_of(uint32_t pair, int half) {
  return __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000U);
}

__device__ inline void store_pair(float* to, float2 pair) {
  *reinterpret_cast<float2*>(to) = pair;
}

__device__ inline void store_pair(bf16* to, float2 pair) {
  *reinterpret_cast<__nv_bfloat162*>(to) = __float22bfloat162_rn(pair);
}

/// A thread's sums that it seldom needs, kept in local memory to leave the registers free.
template <int kSize>
class Shelf {
 public:
  /// threadIdx.y is zero, but an index that the compiler cannot know is what rules out registers.
  __device__ float& operator[](int i) { return values_[4 * threadIdx.y + i]; }

 private:
  alignas(16) float values_[kSize];
};

}  // namespace nybble::cuda
