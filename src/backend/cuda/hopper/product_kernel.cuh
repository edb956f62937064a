#pragma once

// Sums of x Wᵀ or of x W, plain, per expert or per head, with wgmma.
//
// Weights are the left operand, so that NVFP4 can be decoded in registers, and so that the product
// can be as narrow as an expert's tokens are few. A block stays for many items. One thread has the
// copy engine bring weights, other warps gather tokens, and one or two groups multiply.
//
// Each element is summed by one group, along the whole depth and in order, whatever the block's
// shape. So the bits do not depend on the batch.

#include "backend/cuda/hopper/product_copies.cuh"
#include "backend/cuda/hopper/product_results.cuh"

namespace nybble::cuda::hopper {

/// A BlockShape and a kind of product, for the compiler.
template <int kGroupCount, int kStripCount, int kMostTokenCount, int kSharingCount, bool kIsPacked,
          bool kIsTransposed>
struct Kind {
  static constexpr int kGroups = kGroupCount;
  static constexpr int kStrips = kStripCount;
  static constexpr int kMostTokens = kMostTokenCount;
  static constexpr int kSharing = kSharingCount;
  static constexpr bool kPacked = kIsPacked;
  static constexpr bool kTransposed = kIsTransposed;

  static constexpr int kSlices = BlockShape{kGroups, kStrips}.slices(kPacked);
  static constexpr bool kIsWide = kGroups > 1;
  static constexpr int kTokenThreads = kIsWide ? 3 * kWarp : kWarp;
  static constexpr int kThreads = kGroups * kGroupThreads + kWarp + kTokenThreads;
  static constexpr int kFewestTokens = kIsWide ? 16 : 8;
  static constexpr int next_size(int tokens) { return kIsWide ? tokens + 16 : 2 * tokens; }
};

/// Calls body(width) with the narrowest product that holds `rows` tokens.
template <typename K, int kTokens = K::kFewestTokens, typename Body>
__device__ __forceinline__ void with_width(int rows, const Body& body) {
  if constexpr (kTokens < K::kMostTokens) {
    if (rows > kTokens) {
      with_width<K, K::next_size(kTokens)>(rows, body);
      return;
    }
  }
  body(std::integral_constant<int, kTokens>{});
}

/// Makes a group's strips of an item.
template <typename K>
__device__ __forceinline__ void multiply(const Plan& p, const Item& item, int group, Ring& ring) {
  Sums<K::kStrips, K::kMostTokens, K::kTransposed> sums;
  const int bf16_bytes = K::kStrips > 1 ? kBf16TileBytes : p.bf16_tile_bytes();
  const int first_slot = group * K::kStrips;
  const auto for_own_strips = [&](int term, const auto& body) {
    unrolled<K::kStrips>(
        [&](int place) { body(place, Strip::of(p, item, first_slot + place).term(p, term)); });
  };
#pragma unroll 1
  for (int i = 0; i < p.joint_terms; ++i) {
    // The first scale is not needed until the term is done, and so is not waited for.
    for_own_strips(i, [&](int place, const PlannedTerm& term) {
      if (i > 0) {
        sums.set_scale(place, term, item.part, true);
      } else if (const float* scale = global_scale_of(term, item.part)) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(scale));
      }
    });
    const int stages = stages_of<K::kSlices>(p.terms[i]);
    const int offset = first_slot * K::kSlices * (K::kPacked ? kTileBytes : kBf16TileBytes);
    with_width<K>(item.rows, [&](auto width) {
      if constexpr (K::kPacked) {
        sums.template add_nvfp4<width.value, K::kSlices>(ring, stages, offset);
      } else {
        sums.template add_bf16<width.value, K::kSlices, K::kStrips>(ring, stages, offset,
                                                                    bf16_bytes, 0);
      }
    });
    for_own_strips(i, [&](int place, const PlannedTerm& term) {
      sums.set_scale(place, term, item.part, false);
    });
  }

  unrolled<K::kStrips>([&](int place) {
    for_side_terms(p, item, place, [&](int owner, const Strip&, const PlannedTerm& term) {
      const int stages = stages_of<1>(term);
      if (owner == group) {
        sums.set_scale(place, term, item.part, true);
        with_width<K>(item.rows, [&](auto width) {
          sums.template add_bf16<width.value, 1, 1>(ring, stages, 0, bf16_bytes, place);
        });
        return;
      }
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage, ring.advance()) {
        ring.await_filled();
        ring.emptied().arrive_as_warp();
      }
    });
  });

  const Results<K::kStrips> results(p, item, group);
  if (p.rounds_at_once) {
    results.store_rounded(sums);
  } else {
    results.store(sums);
  }
}

template <typename K>
__global__ void __launch_bounds__(K::kThreads, K::kSharing)
    product_kernel(const __grid_constant__ Plan p) {
  if (threadIdx.x < p.stages) {
    const Barrier filled = Ring(p).filled() + 2 * threadIdx.x;
    filled.initialize(1 + (p.boxed_tokens ? 1 : K::kTokenThreads));
    (filled + 1).initialize(4 * K::kGroups);
    publish_to_async_units();
  }
  const Schedule schedule(p);

  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group == K::kGroups) {
    if constexpr (K::kIsWide) {
      keep_registers<40>();
    }
    const int warp = uniform(warp_index() % 4);
    if (warp == 0) {
      if (elected()) {
        supply_weights<K>(p, schedule);
      }
    } else if (!p.boxed_tokens) {
      gather_tokens<K>(p, schedule);
    } else if (warp == 1 && elected()) {
      supply_token_boxes<K>(p, schedule);
    }
  } else {
    if constexpr (K::kIsWide) {
      claim_registers<232>();
    }
    await_inputs();
    Ring ring(p);
    schedule.for_own_items([&](Item item) __attribute__((always_inline)) {
      item = {uniform(item.part), uniform(item.first_row), uniform(item.rows),
              uniform(item.first_strip)};
      multiply<K>(p, item, group, ring);
    });
  }
}

template <BlockShape kShape, bool kPacked, bool kTransposed>
void launch_shape(const Device& device, const Plan& plan) {
  using K =
      Kind<kShape.groups, kShape.strips, kShape.most_tokens, kShape.sharing, kPacked, kTransposed>;
  const Grid grid{.x = plan.blocks,
                  .threads = K::kThreads,
                  .shared_bytes = plan.shared_bytes,
                  .starts_early = true};
  launch(device, product_kernel<K>, grid, plan);
  device.note_product(plan.expert_offsets);
}

template <bool kPacked, bool kTransposed>
void run_plan(const Device& device, const Plan& plan) {
  if (plan.shape == kNarrow) {
    launch_shape<kNarrow, kPacked, kTransposed>(device, plan);
  } else if (plan.shape == kPaired) {
    launch_shape<kPaired, kPacked, kTransposed>(device, plan);
  } else {
    launch_shape<kWide, kPacked, kTransposed>(device, plan);
  }
}

}  // namespace nybble::cuda::hopper
