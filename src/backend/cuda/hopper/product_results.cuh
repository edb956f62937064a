#pragma once

// Storing a group's sums. They pass through shared memory, a few tokens at a time, so that eight
// neighbouring threads write a token's 64 features. The host has checked that all packs are whole
// and aligned.

#include "backend/cuda/activation.cuh"
#include "backend/cuda/hopper/product_sums.cuh"

namespace nybble::cuda::hopper {

__device__ inline Pack widen(const uint4& pairs) {
  const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
  return make_pack([&](int i) { return half_of(words[i / 2], i % 2); });
}

__device__ inline uint4 narrow(const Pack& pack) {
  return {round_pair(pack[0], pack[1]), round_pair(pack[2], pack[3]), round_pair(pack[4], pack[5]),
          round_pair(pack[6], pack[7])};
}

__device__ inline Pack load_aligned(const float* from) {
  const float4 low = reinterpret_cast<const float4*>(from)[0];
  const float4 high = reinterpret_cast<const float4*>(from)[1];
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

__device__ inline void store_aligned(float* to, const Pack& pack) {
  reinterpret_cast<float4*>(to)[0] = {pack[0], pack[1], pack[2], pack[3]};
  reinterpret_cast<float4*>(to)[1] = {pack[4], pack[5], pack[6], pack[7]};
}

/// The reverse of load_matrices<true>.
__device__ inline void store_transposed(uint32_t address, const Fragment& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3])
      : "memory");
}

template <int kStrips>
class Results {
 public:
  __device__ Results(const Plan& p, const Item& item, int group)
      : p_(p),
        group_(group),
        buffer_(dynamic_shared() + p.results_offset + group * kStrips * kResultBytes),
        rows_(item.rows) {
    unrolled<kStrips>([&](int i) {
      const Strip strip = Strip::of(p, item, group * kStrips + i);
      const PlannedSum& sum = p.sums[strip.sum];
      const int col = strip.index * p.strip_features + feature();
      const int pitch = p.heads * sum.features;
      targets_[i] = {.y = sum.y,
                     .index = int64_t{item.first_row + token()} * pitch + col +
                              (p.heads > 1 ? item.part * sum.features : 0),
                     .pitch = pitch,
                     .wide = sum.wide,
                     .present = !strip.spare && feature() < p.strip_features && col < sum.features};
    });
  }

  /// The quick way: the sums are rounded first, and go 32 tokens at a time.
  template <int kMostTokens, bool kTransposed>
  __device__ __forceinline__ void store_rounded(
      const Sums<kStrips, kMostTokens, kTransposed>& sums) const {
    const int lane = thread_ % kWarp;
    const int chunk = thread_ / kWarp * 2 + lane / 8 % 2;
    const uint32_t to =
        buffer_ + (lane % 8 + lane / 16 * 8) * kTokenBytes + (chunk ^ lane % 8) * 16;
    const uint32_t from = buffer_ + token() * kTokenBytes + (thread_ % 8 ^ token() % 8) * 16;
#pragma unroll
    for (int first = 0; first < kMostTokens; first += 32) {
      if (first >= rows_) {
        break;
      }
      synchronize();
      unrolled<kStrips, 2>([&](int i, int half) {
        if (first + 16 * half < kMostTokens) {
          store_transposed(to + i * kResultBytes + half * 16 * kTokenBytes,
                           sums.rounded(i, first / 16 + half));
        }
      });
      synchronize();
      unrolled<2>([&](int half) {
        uint4 packs[kStrips];
        unrolled<kStrips>([&](int i) {
          packs[i] = *shared_pointer<uint4>(from + i * kResultBytes + half * 16 * kTokenBytes);
        });
        write_rounded(first + 16 * half, packs);
      });
    }
  }

  /// The general way, in f32.
  template <int kMostTokens, bool kTransposed>
  __device__ __forceinline__ void store(const Sums<kStrips, kMostTokens, kTransposed>& sums) const {
    const int first_row = thread_ / kWarp * 16 + thread_ % kWarp / 4;
#pragma unroll 1
    for (int first = 0; first < rows_; first += 16) {
      Square squares[kStrips];
      sums.take(first / 16, squares);
      synchronize();
      unrolled<kStrips, Square::kSize>([&](int strip, int i) {
        const int col = thread_ % 4 * 2 + i % 2 + i / 4 * 8;
        *at(strip, col, first_row + i / 2 % 2 * 8) = squares[strip][i];
      });
      synchronize();
      unrolled<kStrips>([&](int i) {
        if (wanted(targets_[i], first)) {
          write(targets_[i], first, load_aligned(at(i, token(), feature())));
        }
      });
    }
  }

 private:
  /// Where this thread's pack of the item's first sixteen tokens goes.
  struct Target {
    void* y;
    int64_t index;
    int pitch;
    bool wide;
    bool present;

    template <typename T>
    __device__ T* in(void* tensor, int first) const {
      return static_cast<T*>(tensor) + index + int64_t{first} * pitch;
    }
    __device__ uint4& rounded_in(void* tensor, int first) const {
      return *reinterpret_cast<uint4*>(in<bf16>(tensor, first));
    }
  };

  __device__ int token() const { return thread_ / 8; }
  __device__ int feature() const { return thread_ % 8 * kPack; }

  __device__ bool wanted(const Target& to, int first) const {
    return to.present && first + token() < rows_;
  }

  __device__ void synchronize() const {
    // A name that the compiler cannot know would reserve all sixteen.
    group_ == 0 ? synchronize_some(1, kGroupThreads) : synchronize_some(2, kGroupThreads);
  }

  __device__ float* at(int strip, int row, int col) const {
    return shared_pointer<float>(buffer_ + strip * kResultBytes) + row * kResultPitch + col;
  }

  __device__ __forceinline__ void write_rounded(int first, const uint4 (&packs)[kStrips]) const {
    unrolled<kStrips>([&](int i) {
      if (const Target& to = targets_[i]; wanted(to, first) && to.y != nullptr) {
        to.rounded_in(to.y, first) = packs[i];
      }
    });
    if (kStrips == 2 && p_.gated != nullptr && wanted(targets_[0], first)) {
      targets_[0].rounded_in(p_.gated, first) =
          narrow(swiglu(widen(packs[0]), widen(packs[kStrips - 1])));
    }
  }

  __device__ __forceinline__ void write(const Target& to, int first, const Pack& pack) const {
    if (to.wide) {
      auto* y = to.template in<float>(to.y, first);
      store_aligned(y, p_.accumulate ? pack + load_aligned(y) : pack);
    } else {
      uint4& y = to.rounded_in(to.y, first);
      y = narrow(p_.accumulate ? pack + widen(y) : pack);
    }
  }

  const Plan& p_;
  int group_;
  int thread_ = unhoisted_thread();
  uint32_t buffer_;
  int rows_;
  Target targets_[kStrips];
};

}  // namespace nybble::cuda::hopper
