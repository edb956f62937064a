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
#include "backend/cuda/hopper/product_sums.cuh"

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
  const int first_slot = group * K::kStrips;
#pragma unroll 1
  for (int i = 0; i < p.joint_terms; ++i) {
    unrolled<K::kStrips>([&](int place) {
      const Strip strip = Strip::of(p, item, first_slot + place);
      sums.change_scale(place, strip.term(p, i), item.part, i == 0);
    });
    const int steps = steps_of(p.terms[i]);
    with_width<K>(item.rows, [&](auto width) {
      if constexpr (K::kPacked) {
        sums.template add_nvfp4<width.value>(ring, steps, first_slot);
      } else {
        sums.template add_bf16<width.value, K::kStrips>(ring, steps, first_slot, 0);
      }
    });
  }

  unrolled<K::kStrips>([&](int place) {
    for_side_terms(p, item, place, [&](int owner, const Strip&, const PlannedTerm& term) {
      if (owner == group) {
        sums.change_scale(place, term, item.part, false);
        with_width<K>(item.rows, [&](auto width) {
          sums.template add_bf16<width.value, 1>(ring, steps_of(term), 0, place);
        });
        return;
      }
#pragma unroll 1
      for (int step = 0; step < steps_of(term); ++step, ring.advance()) {
        ring.await_filled();
        release(ring.emptied());
      }
    });
  });

  const Results<K::kStrips> results(p, item, group);
#pragma unroll 1
  for (int token = 0; token < item.rows; token += 16) {
    Square squares[K::kStrips];
    sums.take(token / 16, squares);
    results.store(token, squares);
  }
}

template <typename K>
__global__ void __launch_bounds__(K::kThreads, K::kSharing)
    product_kernel(const __grid_constant__ Plan p) {
  if (threadIdx.x < p.stages) {
    const Barrier filled = Ring(p).filled() + 2 * threadIdx.x;
    filled.initialize(1 + K::kTokenThreads);
    (filled + 1).initialize(4 * K::kGroups);
    publish_to_async_units();
  }
  const Schedule schedule(p);

  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group == K::kGroups) {
    if constexpr (K::kIsWide) {
      keep_registers<56>();
    }
    if (uniform(warp_index() % 4) > 0) {
      supply_tokens<K::kTokenThreads, K::kMostTokens>(p, schedule);
    } else if (elected()) {
      supply_weights<K::kGroups * K::kStrips, K::kPacked, K::kTransposed>(p, schedule);
    }
  } else {
    if constexpr (K::kIsWide) {
      claim_registers<224>();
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
