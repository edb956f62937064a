#pragma once

// A group's sums: taking stages into them, and storing them.

#include "backend/cuda/activation.cuh"
#include "backend/cuda/hopper/product_schedule.cuh"
#include "backend/cuda/hopper/tiling.cuh"
#include "backend/cuda/hopper/wgmma.cuh"

namespace nybble::cuda::hopper {

__device__ inline void release(Barrier emptied) {
  if (lane_index() == 0) {
    emptied.arrive();
  }
}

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
      release(current.emptied());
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

  /// Likewise, for `kCount` strips from `place`.
  template <int kTokens, int kSlices, int kCount>
  __device__ __forceinline__ void add_bf16(Ring& ring, int stages, int offset, int place) {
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
          const int bytes = (i * kSlices + slice) * kBf16TileBytes + k * (kTransposed ? 2048 : 32);
          Wgmma<kTokens>::template add<kTransposed>(sums_[place + i], weights + bytes, tokens);
        });
      });
      commit_products();
      await_products<1>();
      if (stage > 0) {
        release(previous);
      }
      previous = ring.emptied();
      ring.advance();
    } while (++stage < stages);
    await_products();
    release(previous);
    pin_all();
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

/// Stores a group's strips, sixteen tokens at a time. They pass through shared memory, so that
/// eight neighbouring threads write a token's 64 features.
template <int kStrips>
class Results {
 public:
  __device__ Results(const Plan& p, const Item& item, int group)
      : p_(p),
        group_(group),
        buffer_(dynamic_shared() + p.results_offset + group * kStrips * kResultBytes),
        rows_(item.rows - token()) {
    unrolled<kStrips>([&](int i) {
      const Strip strip = Strip::of(p, item, group * kStrips + i);
      const PlannedSum& sum = p.sums[strip.sum];
      const int col = strip.index * kSide + feature();
      const int pitch = p.heads * sum.features;
      targets_[i] = {.y = sum.y,
                     .index = int64_t{item.first_row + token()} * pitch + col +
                              (p.heads > 1 ? item.part * sum.features : 0),
                     .pitch = pitch,
                     .wide = sum.wide,
                     .present = !strip.spare && col < sum.features};
    });
  }

  __device__ __forceinline__ void store(int first_token, const Square (&squares)[kStrips]) const {
    synchronize();
    const int first_row = thread_ / kWarp * 16 + thread_ % kWarp / 4;
    unrolled<kStrips, Square::kSize>([&](int strip, int i) {
      const int col = thread_ % 4 * 2 + i % 2 + i / 4 * 8;
      *at(strip, col, first_row + i / 2 % 2 * 8) = squares[strip][i];
    });
    synchronize();
    if (first_token < rows_) {
      write(first_token);
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void write(int first_token) const {
    Pack packs[kStrips];
    unrolled<kStrips>([&](int i) {
      const Target& to = targets_[i];
      const int64_t index = to.index + int64_t{first_token} * to.pitch;
      packs[i] = load_aligned(at(i, token(), feature()));
      if (to.present && to.wide) {
        put(static_cast<float*>(to.y) + index, packs[i]);
      } else if (to.present && to.y != nullptr) {
        put(static_cast<bf16*>(to.y) + index, packs[i]);
      }
    });
    if (const Target& to = targets_[0]; kStrips == 2 && p_.gated != nullptr && to.present) {
      store_aligned(static_cast<bf16*>(p_.gated) + to.index + int64_t{first_token} * to.pitch,
                    swiglu(rounded(packs[0]), rounded(packs[kStrips - 1])));
    }
  }

  struct Target {
    void* y;
    int64_t index;
    int pitch;
    bool wide;
    bool present;
  };

  __device__ int token() const { return thread_ / 8; }
  __device__ int feature() const { return thread_ % 8 * kPack; }

  __device__ void synchronize() const {
    // A name that the compiler cannot know would reserve all sixteen.
    group_ == 0 ? synchronize_some(1, kGroupThreads) : synchronize_some(2, kGroupThreads);
  }

  __device__ float* at(int strip, int row, int col) const {
    return shared_pointer<float>(buffer_ + strip * kResultBytes) + row * kResultPitch + col;
  }

  __device__ static Pack rounded(const Pack& pack) {
    return make_pack([&](int i) { return static_cast<float>(static_cast<bf16>(pack[i])); });
  }

  // The host has checked that all packs are whole and aligned.

  template <typename T>
  __device__ static Pack load_aligned(const T* from) {
    uint4 words[RawPack<T>::kWords];
    unrolled<RawPack<T>::kWords>(
        [&](int i) { words[i] = reinterpret_cast<const uint4*>(from)[i]; });
    RawPack<T> raw;
    memcpy(raw.values, words, sizeof(words));
    return make_pack([&](int i) { return static_cast<float>(raw.values[i]); });
  }

  __device__ static void store_aligned(float* to, const Pack& pack) {
    reinterpret_cast<float4*>(to)[0] = {pack[0], pack[1], pack[2], pack[3]};
    reinterpret_cast<float4*>(to)[1] = {pack[4], pack[5], pack[6], pack[7]};
  }

  __device__ static void store_aligned(bf16* to, const Pack& pack) {
    const auto pair = [&](int i) {
      uint32_t word = 0;
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pack[i + 1]), "f"(pack[i]));
      return word;
    };
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }

  template <typename T>
  __device__ void put(T* to, Pack& pack) const {
    if (p_.accumulate) {
      pack = pack + load_aligned(to);
    }
    store_aligned(to, pack);
  }

  const Plan& p_;
  int group_;
  int thread_ = unhoisted_thread();
  uint32_t buffer_;
  int rows_;  ///< of the item, from this thread's on
  Target targets_[kStrips];
};

}  // namespace nybble::cuda::hopper
