#pragma once

// The warps that fill a product's stages.

#include <type_traits>

#include "backend/cuda/hopper/product_schedule.cuh"

namespace nybble::cuda::hopper {

/// Where the copy engine finds one strip of a term's weight.
template <bool kTransposed, int kSlices>
class Bf16Source {
 public:
  static constexpr int kBytes = kSlices * kBf16TileBytes;

  Bf16Source() = default;
  __device__ Bf16Source(const PlannedTerm& term, int part, int strip)
      : map_(&term.map), part_(part), feature_(strip * kSide) {}

  __device__ void copy(int stage, bool /*whole*/, uint32_t to, Barrier landed) const {
    unrolled<kSlices>([&](int slice) {
      const int depth = (stage * kSlices + slice) * kSide;
      copy_box(to + slice * kBf16TileBytes, *map_, kTransposed ? feature_ : depth,
               kTransposed ? depth : feature_, part_, landed);
    });
  }

 private:
  const CUtensorMap* map_;
  int part_;
  int feature_;
};

template <bool kTransposed, int kSlices>
class Nvfp4Source {
 public:
  static_assert(kSlices <= 2);
  static constexpr int kBytes = kSlices * kTileBytes;

  Nvfp4Source() = default;
  __device__ Nvfp4Source(const PlannedTerm& term, int part, int strip)
      : first_(term.tiles + part * term.part_bytes + int64_t{strip} * term.strip_bytes),
        slice_bytes_(kTransposed ? term.slice_bytes : kTileBytes) {}

  /// A stage that is not `whole` holds its one tile twice, the second time against zeros.
  __device__ void copy(int stage, bool whole, uint32_t to, Barrier landed) const {
    const uint8_t* from = first_ + int64_t{stage * kSlices} * slice_bytes_;
    if (!kTransposed && whole) {
      copy_bulk(to, from, kBytes, landed);
      return;
    }
    unrolled<kSlices>([&](int slice) {
      copy_bulk(to + slice * kTileBytes, from + (whole ? slice * slice_bytes_ : 0), kTileBytes,
                landed);
    });
  }

 private:
  const uint8_t* first_;
  int slice_bytes_;
};

template <int kSlices, typename Source, int kCount>
__device__ __forceinline__ void copy_weights(const Source (&sources)[kCount],
                                             const PlannedTerm& term, Ring& ring) {
  const int stages = stages_of<kSlices>(term);
  const int whole_stages = kSlices == 1 ? stages : term.depth / (kSlices * kSide);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, ring.advance()) {
    ring.await_emptied();
    ring.filled().arrive_expecting(kCount * Source::kBytes);
    unrolled<kCount>([&](int i) {
      sources[i].copy(stage, stage < whole_stages, ring.weights() + i * Source::kBytes,
                      ring.filled());
    });
  }
}

/// One thread's work. It fetches frozen weights while earlier kernels still run.
template <typename K>
__device__ __forceinline__ void supply_weights(const Plan& p, const Schedule& schedule) {
  using Source = std::conditional_t<K::kPacked, Nvfp4Source<K::kTransposed, K::kSlices>,
                                    Bf16Source<K::kTransposed, K::kSlices>>;
  const auto await_writers = [](const PlannedTerm& term) {
    if (!term.frozen) {
      await_inputs();
    }
  };
  Ring ring(p);
  schedule.for_own_items([&](const Item& item) {
#pragma unroll 1
    for (int i = 0; i < p.joint_terms; ++i) {
      Source sources[K::kGroups * K::kStrips];
      unrolled<K::kGroups * K::kStrips>([&](int slot) {
        const Strip strip = Strip::of(p, item, slot);
        await_writers(strip.term(p, i));
        sources[slot] = {strip.term(p, i), item.part, strip.index};
      });
      copy_weights<K::kSlices>(sources, p.terms[i], ring);
    }
#pragma unroll 1
    for (int place = 0; place < K::kStrips; ++place) {
      for_side_terms(p, item, place, [&](int, const Strip& strip, const PlannedTerm& term) {
        await_writers(term);
        const Bf16Source<K::kTransposed, 1> sources[] = {{term, item.part, strip.index}};
        copy_weights<1>(sources, term, ring);
      });
    }
  });
}

/// Calls copy(item, term, slices in a stage, ring) for all of a block's terms in turn.
template <typename K, typename Copy>
__device__ __forceinline__ void for_all_terms(const Plan& p, const Schedule& schedule,
                                              const Copy& copy) {
  await_inputs();
  Ring ring(p);
  schedule.for_own_items([&](const Item& item) {
#pragma unroll 1
    for (int i = 0; i < p.joint_terms; ++i) {
      copy(item, p.terms[i], K::kSlices, ring);
    }
#pragma unroll 1
    for (int place = 0; place < K::kStrips; ++place) {
      for_side_terms(p, item, place, [&](int, const Strip&, const PlannedTerm& term) {
        copy(item, term, 1, ring);
      });
    }
  });
}

/// One thread's work, where no rows need gathering.
template <typename K>
__device__ __forceinline__ void supply_token_boxes(const Plan& p, const Schedule& schedule) {
  const auto copy = [&](const Item& item, const PlannedTerm& term, int slices, Ring& ring) {
#pragma unroll 1
    for (int depth = 0; depth < term.depth; depth += slices * kSide, ring.advance()) {
      ring.await_emptied();
      ring.filled().arrive_expecting(slices * p.tile_tokens * kTokenBytes);
      for (int slice = 0; slice < slices; ++slice) {
        copy_box(ring.tokens(slice), term.x_map, depth + slice * kSide, item.first_row,
                 p.heads > 1 ? item.part : 0, ring.filled());
      }
    }
  };
  for_all_terms<K>(p, schedule, copy);
}

/// If `wanted`, starts copying 16 bytes from `row` rows past `x`, or zeros if they are not
/// `present`. As one volatile statement, it neither branches nor keeps a pointer for each row.
__device__ inline void copy_from_row(uint32_t to, const bf16* x, uint32_t row, uint32_t row_bytes,
                                     bool wanted, bool present) {
  asm volatile(
      "{ .reg .pred wanted; .reg .u64 from;"
      "  setp.ne.b32 wanted, %4, 0;"
      "  mad.wide.u32 from, %2, %3, %1;"
      "  @wanted cp.async.cg.shared.global.L2::128B [%0], [from], 16, %5; }" ::"r"(to),
      "l"(x), "r"(row), "r"(row_bytes), "r"(wanted ? 1 : 0), "r"(present ? 16 : 0));
}

/// The work of the warps after the weights'. Eight threads take each row, and rows beyond the
/// item's keep whatever they held.
template <typename K>
__device__ __forceinline__ void gather_tokens(const Plan& p, const Schedule& schedule) {
  constexpr int kRowsAtOnce = K::kTokenThreads / 8;
  constexpr int kTurns = pieces(K::kMostTokens, kRowsAtOnce);
  static_assert(kRowsAtOnce % 8 == 4, "the swizzle below alternates from turn to turn");

  const auto copy = [&](const Item& item, const PlannedTerm& term, int slices, Ring& ring) {
    const int thread = unhoisted_thread() - kWarp;
    const int own_row = thread / 8;
    const int turns = pieces(item.rows - own_row, kRowsAtOnce);
    uint32_t rows[kTurns];
    unrolled<kTurns>([&](int i) {
      const int row = item.first_row + own_row + i * kRowsAtOnce;
      rows[i] = term.rows != nullptr && i < turns ? term.rows[row] : row;
    });

    const uint32_t place = own_row * kTokenBytes + (thread % 8 ^ own_row % 8) * 16;
    const auto copy_slice = [&](uint32_t to, int col) {
      const bf16* x = static_cast<const bf16*>(term.x) + col;
      const auto copy_turn = [&](int i) {
        copy_from_row((to ^ (i % 2 * 64)) + i * kRowsAtOnce * kTokenBytes, x, rows[i],
                      2 * term.depth, i < turns, col < term.depth);
      };
      copy_turn(0);
      if (item.rows > kRowsAtOnce) {
        unrolled<kTurns - 1>([&](int i) { copy_turn(i + 1); });
      }
    };
#pragma unroll 1
    for (int depth = 0; depth < term.depth; depth += slices * kSide, ring.advance()) {
      ring.await_emptied();
      for (int slice = 0; slice < slices; ++slice) {
        copy_slice(ring.tokens(slice) + place, depth + slice * kSide + thread % 8 * 8);
      }
      ring.filled().arrive_after_copies();
    }
  };
  for_all_terms<K>(p, schedule, copy);
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace nybble::cuda::hopper
