#pragma once

// The warps that fill a product's stages.

#include "backend/cuda/hopper/product_schedule.cuh"

namespace nybble::cuda::hopper {

/// Where the copy engine finds one strip of a term's weight.
template <bool kPacked, bool kTransposed>
struct WeightSource {
  static constexpr int kBytes = kPacked ? kTileBytes : kBf16TileBytes;
  const PlannedTerm* term;
  int strip;

  __device__ void copy(int part, int step, uint32_t to, Barrier landed) const {
    if constexpr (kPacked) {
      const uint8_t* from = term->tiles + part * term->part_bytes +
                            int64_t{strip} * term->strip_bytes + int64_t{step} * term->step_bytes;
      copy_bulk(to, from, kBytes, landed);
    } else {
      copy_box(to, term->map, kSide * (kTransposed ? strip : step),
               kSide * (kTransposed ? step : strip), part, landed);
    }
  }
};

template <typename Source, int kCount>
__device__ __forceinline__ void copy_weights(const Source (&sources)[kCount], int part,
                                             Ring& ring) {
  unrolled<kCount>([&](int i) {
    if (!sources[i].term->frozen) {
      await_inputs();
    }
  });
  const int steps = steps_of(*sources[0].term);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.await_emptied();
    ring.filled().arrive_expecting(kCount * Source::kBytes);
    unrolled<kCount>([&](int i) {
      sources[i].copy(part, step, ring.weights() + i * Source::kBytes, ring.filled());
    });
  }
}

/// One thread's work. It fetches frozen weights while earlier kernels still run.
template <int kStrips, bool kPacked, bool kTransposed>
__device__ __forceinline__ void supply_weights(const Plan& p, const Schedule& schedule) {
  Ring ring(p);
  schedule.for_own_items([&](const Item& item) {
#pragma unroll 1
    for (int i = 0; i < p.joint_terms; ++i) {
      WeightSource<kPacked, kTransposed> sources[kStrips];
      unrolled<kStrips>([&](int slot) {
        const Strip strip = Strip::of(p, item, slot);
        sources[slot] = {&strip.term(p, i), strip.index};
      });
      copy_weights(sources, item.part, ring);
    }
#pragma unroll 1
    for (int place = 0; place < p.shape.strips; ++place) {
      for_side_terms(p, item, place, [&](int, const Strip& strip, const PlannedTerm& term) {
        const WeightSource<false, kTransposed> sources[] = {{&term, strip.index}};
        copy_weights(sources, item.part, ring);
      });
    }
  });
}

/// Eight threads take each row. Rows beyond the item's keep whatever they held.
template <int kThreads, int kMostTokens>
__device__ __forceinline__ void copy_tokens(const Plan& p, const Item& item,
                                            const PlannedTerm& term, Ring& ring) {
  const int thread = unhoisted_thread() - kWarp;
  constexpr int kRowsAtOnce = kThreads / 8;
  constexpr int kTurns = pieces(kMostTokens, kRowsAtOnce);
  static_assert(kRowsAtOnce % 8 == 4, "the swizzle below alternates from turn to turn");
  const int own_row = thread / 8;
  const int turns = pieces(item.rows - own_row, kRowsAtOnce);
  uint32_t rows[kTurns];
  unrolled<kTurns>([&](int i) {
    const int row = item.first_row + own_row + i * kRowsAtOnce;
    rows[i] = term.rows != nullptr && i < turns ? term.rows[row] : row;
  });

  const uint32_t pitch = 2 * p.heads * term.depth;
  const uint32_t place = own_row * kTokenBytes + (thread % 8 ^ own_row % 8) * 16;
  const auto* x = static_cast<const uint8_t*>(term.x) +
                  (p.heads > 1 ? 2 * item.part * term.depth : 0) + thread % 8 * 16;
#pragma unroll 1
  for (int left = term.depth; left > 0; left -= kSide, x += kTokenBytes, ring.advance()) {
    const bool present = thread % 8 * 8 < left;
    ring.await_emptied();
    const uint32_t to = ring.tokens() + place;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (i >= turns) {
        break;
      }
      // Volatile, because a pointer kept for each row would not fit in the registers.
      const void* from = nullptr;
      asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(rows[i]), "r"(pitch), "l"(x));
      copy_async<16>((to ^ (i % 2 * 64)) + i * kRowsAtOnce * kTokenBytes, from, present);
    }
    ring.filled().arrive_after_copies();
  }
}

/// The work of `kThreads` threads, which follow the first warp of their group.
template <int kThreads, int kMostTokens>
__device__ __forceinline__ void supply_tokens(const Plan& p, const Schedule& schedule) {
  await_inputs();
  Ring ring(p);
  schedule.for_own_items([&](const Item& item) {
    const auto copy = [&](const PlannedTerm& term) {
      copy_tokens<kThreads, kMostTokens>(p, item, term, ring);
    };
#pragma unroll 1
    for (int i = 0; i < p.joint_terms; ++i) {
      copy(p.terms[i]);
    }
#pragma unroll 1
    for (int place = 0; place < p.shape.strips; ++place) {
      for_side_terms(p, item, place,
                     [&](int, const Strip&, const PlannedTerm& term) { copy(term); });
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace nybble::cuda::hopper
