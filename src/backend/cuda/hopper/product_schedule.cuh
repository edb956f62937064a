#pragma once

// The order of a product's work, which the warps that copy and those that multiply each follow.

#include "backend/cuda/hopper/barrier.cuh"
#include "backend/cuda/hopper/product_plan.h"
#include "backend/cuda/reduce.cuh"

namespace nybble::cuda::hopper {

/// The thread's number in its group. Nothing that is computed from it is hoisted out of loops,
/// where it would take registers from the sums.
__device__ inline int unhoisted_thread() {
  uint32_t thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread % kGroupThreads);
}

/// Some strips of a tile of one part's tokens.
struct Item {
  int part;
  int first_row;
  int rows;
  int first_strip;
};

/// Numbers the items, part by part. Only the GPU knows how many rows each expert has.
class Schedule {
 public:
  /// The whole block calls it, and it ends with a barrier.
  __device__ explicit Schedule(const Plan& plan) : p_(plan) {
    if (p_.experts > 0) {
      if (!p_.settled_offsets) {
        await_inputs();
      }
      for (int i = threadIdx.x; i <= p_.experts; i += blockDim.x) {
        offsets()[i] = __ldcg(p_.expert_offsets + i);
      }
      __syncthreads();
      if (warp_index() == 0) {
        number_tiles();
      }
    }
    __syncthreads();
    const int tiles = p_.experts > 0 ? first_tiles()[p_.experts] : p_.heads * tiles_of(p_.rows);
    items_ = uniform(tiles * p_.items_in_tile);
  }

  /// Calls body(item) for each of this block's items.
  template <typename Body>
  __device__ __forceinline__ void for_own_items(const Body& body) const {
#pragma unroll 1
    for (int index = blockIdx.x; index < items_; index += gridDim.x) {
      body(item(index));
    }
  }

 private:
  __device__ int* offsets() const {
    return shared_pointer<int>(dynamic_shared() + p_.schedule_offset);
  }
  __device__ int* first_tiles() const { return offsets() + p_.experts + 1; }
  __device__ int tiles_of(int rows) const {
    return static_cast<int>(__umulhi(rows + p_.tile_tokens - 1, p_.tile_reciprocal));
  }
  __device__ int rows_of(int expert) const { return offsets()[expert + 1] - offsets()[expert]; }

  /// Each lane takes a run of experts.
  __device__ void number_tiles() const {
    const int run = pieces(p_.experts, kWarp);
    const int begin = min(lane_index() * run, p_.experts);
    const int end = min(begin + run, p_.experts);
    int tiles = 0;
#pragma unroll 8
    for (int expert = begin; expert < end; ++expert) {
      tiles += tiles_of(rows_of(expert));
    }
    int next = sum_of_earlier_lanes(tiles);
#pragma unroll 2
    for (int expert = begin; expert < end; ++expert) {
      first_tiles()[expert] = next;
      next += tiles_of(rows_of(expert));
    }
    if (lane_index() == kWarp - 1) {
      first_tiles()[p_.experts] = next;
    }
  }

  __device__ int expert_of(int tile) const {
    int low = 0;
    for (int high = p_.experts; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_tiles()[middle] <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  __device__ Item item(int index) const {
    const int across = p_.items_in_tile;
    const bool routed = p_.experts > 0;
    const int part = routed ? expert_of(index / across) : index / (across * tiles_of(p_.rows));
    const int rows = routed ? rows_of(part) : p_.rows;
    const int tiles = tiles_of(rows);
    index -= (routed ? first_tiles()[part] : part * tiles) * across;

    const int first_row = routed ? offsets()[part] : 0;
    if (tiles == 1) {
      return {part, first_row, rows, index * p_.shape.all_strips()};
    }

    // Items go through bands of token tiles, so that those that run together share L2's contents.
    constexpr int kBand = 16;
    const int band_start = index / (kBand * across) * kBand;
    const int band_height = min(kBand, tiles - band_start);
    index -= band_start * across;

    // A part's tiles are as equal as multiples of 16 can be.
    const int size = min(pieces(rows, 16 * tiles) * 16, p_.tile_tokens);
    const int skipped = (band_start + index % band_height) * size;
    return {.part = part,
            .first_row = first_row + skipped,
            .rows = min(size, rows - skipped),
            .first_strip = index / band_height * p_.shape.all_strips()};
  }

  const Plan& p_;
  int items_ = 0;
};

/// One of an item's strips. A spare one repeats the plan's last, and is not stored.
struct Strip {
  int sum;
  int index;  ///< within its sum
  bool spare;

  __device__ static Strip of(const Plan& p, const Item& item, int slot) {
    const bool spare = item.first_strip + slot >= p.strips;
    const int strip = min(item.first_strip + slot, p.strips - 1);
    if (p.gated != nullptr) {
      return {strip % 2, strip / 2, spare};
    }
    int sum = 0;
    unrolled<Plan::kMostSums - 1>(
        [&](int i) { sum += i + 1 < p.sum_count && p.sums[i + 1].first_strip <= strip ? 1 : 0; });
    return {sum, strip - p.sums[sum].first_strip, spare};
  }

  __device__ const PlannedTerm& term(const Plan& p, int i) const {
    return p.terms[p.sums[sum].first_term + i];
  }
};

/// Calls body(group, strip, term) for the side terms of each group's strip number `place`.
template <typename Body>
__device__ __forceinline__ void for_side_terms(const Plan& p, const Item& item, int place,
                                               const Body& body) {
#pragma unroll 1
  for (int group = 0; group < p.shape.groups && p.has_side_terms; ++group) {
    const Strip strip = Strip::of(p, item, group * p.shape.strips + place);
#pragma unroll 1
    for (int i = p.joint_terms; i < p.sums[strip.sum].terms && !strip.spare; ++i) {
      body(group, strip, strip.term(p, i));
    }
  }
}

/// Zeros fill up a term's last stage.
template <int kSlices>
__device__ int stages_of(const PlannedTerm& term) {
  return pieces(term.depth, kSlices * kSide);
}

/// A warp's place in the ring of stages. A stage holds each strip's slices of weights, and then
/// the slices of tokens.
class Ring {
 public:
  __device__ explicit Ring(const Plan& plan) : p_(plan) { rewind(); }

  __device__ uint32_t weights() const { return stage_; }
  __device__ uint32_t tokens(int slice = 0) const {
    return stage_ + p_.tokens_offset + slice * p_.tile_tokens * kTokenBytes;
  }
  __device__ Barrier filled() const { return filled_; }
  __device__ Barrier emptied() const { return filled_ + 1; }

  __device__ bool is_filled() const { return filled().has_ended(lap_); }
  __device__ void await_filled() const { filled().wait(lap_); }
  __device__ void await_emptied() const { emptied().sleep_until_end(lap_ ^ 1); }

  __device__ void advance() {
    stage_ += p_.stage_bytes;
    filled_ = filled_ + 2;
    if (filled_.address == dynamic_shared() + p_.schedule_offset) {
      rewind();
      lap_ ^= 1;
    }
  }

 private:
  __device__ void rewind() {
    stage_ = dynamic_shared();
    filled_ = {dynamic_shared() + p_.barriers_offset};
  }

  const Plan& p_;
  uint32_t stage_ = 0;
  Barrier filled_{};
  uint32_t lap_ = 0;
};

}  // namespace nybble::cuda::hopper
