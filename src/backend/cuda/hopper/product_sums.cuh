#pragma once

// A group's sums, and taking stages into them.

#include "backend/cuda/hopper/product_schedule.cuh"
#include "backend/cuda/hopper/tiling.cuh"
#include "backend/cuda/hopper/wgmma.cuh"

namespace nybble::cuda::hopper {

/// Where a term's scale for one part has a factor in device memory, or null.
__device__ inline const float* global_scale_of(const PlannedTerm& term, int part) {
  return term.table != nullptr ? &term.table[part].global_scale : nullptr;
}

/// The true sums are these times the last term's scale. Products use the first `kTokens` tokens'.
template <int kStrips, int kMostTokens, bool kTransposed>
class Sums {
 public:
  /// States the scale of what a strip holds, or with `converts` changes it to the term's.
  __device__ __forceinline__ void set_scale(int place, const PlannedTerm& term, int part,
                                            bool converts) {
    const float* global_scale = global_scale_of(term, part);
    const float scale = term.scale * (global_scale != nullptr ? __ldg(global_scale) : 1);
    if (converts) {
      const float ratio = scales_[place] / scale;
      unrolled<kSize>([&](int i) { sums_[place][i] *= ratio; });
    }
    scales_[place] = scale;
  }

  /// Adds a term to all strips, whose weights begin `offset` bytes into each stage.
  template <int kTokens, int kSlices>
  __device__ __forceinline__ void add_nvfp4(Ring& ring, int stages, int offset) {
    // In steps of 16 of depth. Larger batches would need more registers.
    constexpr int kBatch = kStrips == 1 ? 2 : 1;
    constexpr int kSteps = 4 * kSlices;
    TileShare<kTransposed> shares[kStrips];
    Fragment left[kBatch][kStrips];
    const auto load = [&](uint32_t weights, int slice) {
      unrolled<kStrips>(
          [&](int i) { shares[i].load(weights + offset + (i * kSlices + slice) * kTileBytes); });
    };
    const auto decode = [&](int step) {
      unrolled<kBatch, kStrips>([&](int k, int i) {
        left[k][i] = shares[i].decode(step % 4 + k);
        pin(left[k][i]);
      });
    };

    // A batch is decoded while the one before it runs, and a slice is loaded a batch before that.
    const auto take_stage = [&](bool last) {
      const Ring current = ring;
      ring.advance();
      const bool next_is_filled = last || ring.is_filled();
      unrolled<kSteps / kBatch>([&](int batch) {
        const int step = batch * kBatch;
        const int next = step + kBatch;
        if (next == kSteps && !last) {
          if (!next_is_filled) {
            ring.await_filled();
          }
          load(ring.weights(), 0);
        } else if (next < kSteps && next % 4 == 0) {
          load(current.weights(), next / 4);
        }
        const auto tokens = SharedOperand::at(current.tokens(step / 4));
        begin_products();
        unrolled<kBatch, kStrips>([&](int k, int i) {
          Wgmma<kTokens>::add(sums_[i], left[k][i], tokens + 32 * (step % 4 + k));
        });
        commit_products();
        await_products<1>();
        if (next < kSteps || !last) {
          decode(next);
        }
      });
      // If a batch ran on as the loop turns, its registers would be reserved throughout the kernel.
      __syncwarp();
      await_products();
      current.emptied().arrive_as_warp();
    };

    ring.await_filled();
    load(ring.weights(), 0);
    decode(0);
    pin_all();
#pragma unroll 1
    for (int stage = 1; stage < stages; ++stage) {
      take_stage(false);
    }
    take_stage(true);
    pin_all();
  }

  /// Likewise, for `kCount` strips from `place`. Tiles that are thin overlap what follows them,
  /// which only spoils features that are not stored.
  template <int kTokens, int kSlices, int kCount>
  __device__ __forceinline__ void add_bf16(Ring& ring, int stages, int offset, int tile_bytes,
                                           int place) {
    Barrier previous{};
    int stage = 0;
    pin_all();
    // With a path around the loop, the assembler would not let products overlap.
#pragma unroll 1
    do {
      const auto weights = SharedOperand::at(ring.weights() + offset);
      ring.await_filled();
      begin_products();
      unrolled<kSlices, 4>([&](int slice, int k) {
        const auto tokens = SharedOperand::at(ring.tokens(slice)) + 32 * k;
        unrolled<kCount>([&](int i) {
          const int bytes = (i * kSlices + slice) * tile_bytes + k * (kTransposed ? 2048 : 32);
          Wgmma<kTokens>::template add<kTransposed>(sums_[place + i], weights + bytes, tokens);
        });
      });
      commit_products();
      await_products<1>();
      if (stage > 0) {
        previous.arrive_as_warp();
      }
      previous = ring.emptied();
      ring.advance();
    } while (++stage < stages);
    await_products();
    previous.arrive_as_warp();
    pin_all();
  }

  /// The scaled sums of sixteen tokens from 16 * `index`, rounded. The index must be a constant.
  __device__ __forceinline__ Fragment rounded(int place, int index) const {
    Fragment pairs;
    unrolled<4>([&](int i) {
      const float* pair = sums_[place] + Square::kSize * index + 2 * i;
      pairs[i] = round_pair(__fmul_rn(pair[0], scales_[place]), __fmul_rn(pair[1], scales_[place]));
    });
    return pairs;
  }

  /// The scaled sums of sixteen tokens from 16 * `index`, for each strip.
  __device__ __forceinline__ void take(int index, Square (&squares)[kStrips]) const {
    take_among<0, kMostTokens / 16>(index, squares);
  }

 private:
  static constexpr int kSize = kMostTokens / 2;

  __device__ __forceinline__ void pin_all() {
    unrolled<kStrips>([&](int i) { pin<kSize>(sums_[i]); });
  }

  /// Registers have no index at run time, so this branches its way to them.
  template <int kBegin, int kEnd>
  __device__ __forceinline__ void take_among(int index, Square (&squares)[kStrips]) const {
    constexpr int kMiddle = (kBegin + kEnd) / 2;
    if constexpr (kEnd - kBegin == 1) {
      unrolled<kStrips, Square::kSize>([&](int strip, int i) {
        // Volatile, or the compiler would scale all sums ahead of the branches, and spill them.
        asm volatile("mul.rn.f32 %0, %1, %2;"
                     : "=f"(squares[strip][i])
                     : "f"(sums_[strip][Square::kSize * kBegin + i]), "f"(scales_[strip]));
      });
    } else if (index < kMiddle) {
      take_among<kBegin, kMiddle>(index, squares);
    } else {
      take_among<kMiddle, kEnd>(index, squares);
    }
  }

  float sums_[kStrips][kSize] = {};
  float scales_[kStrips] = {};
};

}  // namespace nybble::cuda::hopper
