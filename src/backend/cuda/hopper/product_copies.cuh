#pragma once

// The warps that fill a product's stages.

#include <type_traits>

#include "backend/cuda/hopper/cache_policy.cuh"
#include "backend/cuda/hopper/product_schedule.cuh"

namespace nybble::cuda::hopper {

/// Where the copy engine finds one strip of a term's weight.
template <bool kTransposed, int kSlices>
class Bf16Source {
 public:
  Bf16Source() = default;
  __device__ Bf16Source(const Plan& p, const PlannedTerm& term, int part, int strip)
      : map_(&term.map),
        part_(term.place_of(part)),
        feature_(strip * p.strip_features),
        tile_bytes_(p.bf16_tile_bytes()) {}

  __device__ int bytes() const { return kSlices * tile_bytes_; }

  __device__ void copy(int stage, bool /*whole*/, uint32_t to, Barrier landed,
                       const CachePolicy& policy) const {
    unrolled<kSlices>([&](int slice) {
      const int depth = (stage * kSlices + slice) * kSide;
      policy.copy_box(to + slice * tile_bytes_, *map_, kTransposed ? feature_ : depth,
                      kTransposed ? depth : feature_, part_, landed);
    });
  }

 private:
  const CUtensorMap* map_ = nullptr;
  int part_ = 0;
  int feature_ = 0;
  int tile_bytes_ = 0;
};

template <bool kTransposed, int kSlices>
class Nvfp4Source {
 public:
  static_assert(kSlices <= 2);

  Nvfp4Source() = default;
  __device__ Nvfp4Source(const Plan& /*p*/, const PlannedTerm& term, int part, int strip)
      : first_(term.tiles + term.place_of(part) * term.part_bytes +
               int64_t{strip} * term.strip_bytes),
        slice_bytes_(kTransposed ? term.slice_bytes : kTileBytes) {}

  __device__ int bytes() const { return kSlices * kTileBytes; }

  /// A stage that is not `whole` holds its one tile twice, the second time against zeros.
  __device__ void copy(int stage, bool whole, uint32_t to, Barrier landed,
                       const CachePolicy& policy) const {
    const uint8_t* from = first_ + int64_t{stage} * kSlices * slice_bytes_;
    if (!kTransposed && whole) {
      policy.copy_bulk(to, from, bytes(), landed);
      return;
    }
    unrolled<kSlices>([&](int slice) {
      policy.copy_bulk(to + slice * kTileBytes, from + (whole ? slice * slice_bytes_ : 0),
                       kTileBytes, landed);
    });
  }

 private:
  const uint8_t* first_ = nullptr;
  int slice_bytes_ = 0;
};

template <int kSlices, typename Source, int kCount>
__device__ __forceinline__ void copy_weights(const Plan& p, const Source (&sources)[kCount],
                                             const PlannedTerm& term, Ring& ring) {
  const int stages = stages_of<kSlices>(term);
  const int whole_stages = kSlices == 1 ? stages : term.depth / (kSlices * kSide);
  const int strip_bytes = sources[0].bytes();
  const CachePolicy policy(p.reads_weights_once);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, ring.advance()) {
    ring.await_emptied();
    ring.filled().arrive_expecting(kCount * strip_bytes);
    unrolled<kCount>([&](int i) {
      sources[i].copy(stage, stage < whole_stages, ring.weights() + i * strip_bytes, ring.filled(),
                      policy);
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
        sources[slot] = {p, strip.term(p, i), item.part, strip.index};
      });
      copy_weights<K::kSlices>(p, sources, p.terms[i], ring);
    }
#pragma unroll 1
    for (int place = 0; place < K::kStrips; ++place) {
      for_side_terms(p, item, place, [&](int, const Strip& strip, const PlannedTerm& term) {
        await_writers(term);
        const Bf16Source<K::kTransposed, 1> sources[] = {{p, term, item.part, strip.index}};
        copy_weights<1>(p, sources, term, ring);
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

/// If `wanted`, starts copying 16 bytes, or zeros if they are not `present`. It does not branch.
__device__ inline void copy_if(bool wanted, uint32_t to, const uint4* from, bool present) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "  @wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %3; }" ::"r"(to),
      "l"(from), "r"(wanted ? 1 : 0), "r"(present ? 16 : 0));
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
    uint32_t starts[kTurns];  // in packs; pointers would not fit in the registers
    unrolled<kTurns>([&](int i) {
      const int row = item.first_row + own_row + i * kRowsAtOnce;
      const uint32_t source = term.rows != nullptr && i < turns ? term.rows[row] : row;
      starts[i] = source * (term.depth / kPack);
    });

    const auto* x = static_cast<const uint4*>(term.x);
    const uint32_t place = own_row * kTokenBytes + (thread % 8 ^ own_row % 8) * 16;
    const auto copy_slice = [&](uint32_t to, int pack) {
      const auto copy_turn = [&](int i) {
        copy_if(i < turns, (to ^ (i % 2 * 64)) + i * kRowsAtOnce * kTokenBytes,
                x + (starts[i] + pack), pack * kPack < term.depth);
      };
      // Most items of a small batch need one turn, and those of a middling one need four.
      constexpr int kSome = 4;
      copy_turn(0);
      if (item.rows > kRowsAtOnce) {
        unrolled<kSome - 1>([&](int i) { copy_turn(1 + i); });
        if (item.rows > kSome * kRowsAtOnce) {
          unrolled<kTurns - kSome>([&](int i) { copy_turn(kSome + i); });
        }
      }
    };
#pragma unroll 1
    for (int depth = 0; depth < term.depth; depth += slices * kSide, ring.advance()) {
      ring.await_emptied();
      for (int slice = 0; slice < slices; ++slice) {
        copy_slice(ring.tokens(slice) + place, (depth + slice * kSide) / kPack + thread % 8);
      }
      ring.filled().arrive_after_copies();
    }
  };
  for_all_terms<K>(p, schedule, copy);
  finish_copies();
}

}  // namespace nybble::cuda::hopper
