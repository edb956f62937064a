// Attention's forward pass for batches that fill the GPU. attention_tiles.cuh defines the terms.
//
// A block a multiprocessor takes items in turn, with three groups of warps. The first scores a
// tile, weighs it, and sums the left half of the values. It passes the weights to the second, which
// sums the right half while the first scores the next tile. The third gathers.

#include "backend/cuda/hopper/attention.h"
#include "backend/cuda/hopper/attention_softmax.cuh"

namespace nybble::cuda::hopper {
namespace {

constexpr int kThreads = 3 * kGroupThreads;
constexpr int kHalf = kValueDim / 2;

/// From each thread of the first group to its twin in the second.
struct Letter {
  alignas(16) Fragment weights[kPanelSteps][kGroupThreads];
  float2 factors[kGroupThreads / 4];
};

/// The block's shared memory, and how far this thread has got in using it.
struct Workspace {
  using Keys = KeyRing<2>;
  static constexpr int kLetterAt = kKeyTileBytes + Keys::kBytes;
  static constexpr int kSlotsAt = kLetterAt + sizeof(Letter);
  static constexpr int kBytes = kPanelAlignment + kSlotsAt + 2 * Slot::kBytes + Keys::kBarrierBytes;

  uint32_t queries = first_panel();
  Letter& letter = *shared_pointer<Letter>(queries + kLetterAt);
  Slot query_slot{{queries + kSlotsAt}};
  Slot letter_slot{{queries + kSlotsAt + Slot::kBytes}};
  Keys keys{queries + kKeyTileBytes, queries + kSlotsAt + 2 * Slot::kBytes};
};

struct Results {
  bf16* values;
  float* log_sum_exp;
};

/// Later tokens see more keys, so they go first.
__device__ int first_item(const LatentProblem& p) {
  return p.items - 1 - static_cast<int>(blockIdx.x);
}

__device__ int64_t first_row_of_warp(int item) {
  return int64_t{item} * kTile + 16 * warp_in_group();
}

/// Peaks are whole numbers, so after the first tiles they seldom move.
__device__ void rescale(float (&sums)[kHalf / 2], float2 factors) {
  if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) {
    scale_rows(sums, factors);
  }
  pin<kHalf / 2>(sums);
}

__device__ void gather(const LatentProblem& p, Workspace& shared) {
  for (int item = first_item(p); item >= 0; item -= gridDim.x, ++shared.query_slot.use) {
    const KeyList list = p.list(item);
    shared.query_slot.await_room();
    copy_item<kKeyDim>(p.queries, item, shared.queries);
    shared.query_slot.filled.arrive_after_copies();
    for (int index = 0; index < list.tiles(); ++index) {
      shared.keys.gather(p, list, index);
    }
  }
  finish_copies();
}

__device__ void weigh_and_sum_left(const LatentProblem& p, const Results& results,
                                   Workspace& shared) {
  const int thread = thread_in_group();
  const auto send = [&](float2 factors) {
    if (thread % 4 == 0) {
      shared.letter.factors[thread / 4] = factors;
    }
    shared.letter_slot.filled.arrive();
    ++shared.letter_slot.use;
  };

  float dots[kTile / 2] = {};
  for (int item = first_item(p); item >= 0; item -= gridDim.x, ++shared.query_slot.use) {
    float sums[kHalf / 2] = {};
    ListSoftmax softmax;
    int keys_left = uniform(p.list(item).length);
    shared.query_slot.await_contents();
    for (; keys_left > 0; keys_left -= kTile, shared.keys.advance()) {
      shared.keys.dot_products<kKeyPanels>(shared.queries, dots);
      if (keys_left <= kTile) {
        shared.query_slot.release();
      }
      TileSoftmax tile(dots, keys_left, p.scale);
      const float2 factors = softmax.open_tile(tile.peak(0), tile.peak(1));
      rescale(sums, factors);

      // The first step's product runs while the others are weighed.
      Fragment weights[kPanelSteps];
      const auto add_step = [&](int step) {
        Wgmma<kHalf>::add<true>(sums, weights[step],
                                shared.keys.columns_from(0) + step * kStepBytes);
      };
      shared.letter_slot.await_room();
      unrolled<kPanelSteps>([&](int step) {
        weights[step] = softmax.fit(tile.weigh(step));
        shared.letter.weights[step][thread] = weights[step];
        if (step == 0) {
          begin_products();
          add_step(0);
        }
      });
      send(factors);
      begin_products();
      unrolled<kPanelSteps - 1>([&](int step) { add_step(1 + step); });
      commit_products();
      softmax.close_tile(tile.mass(0), tile.mass(1));
      await_products();
      pin<kHalf / 2>(sums);
      shared.keys.release_left();
    }

    const float2 normalizers = softmax.normalizers();
    shared.letter_slot.await_room();
    send(normalizers);
    scale_rows(sums, normalizers);
    write_rows<kHalf>(sums, results.values + first_row_of_warp(item) * kValueDim, kValueDim);
    softmax.write_log_sum_exp(results.log_sum_exp + first_row_of_warp(item));
  }
}

__device__ void sum_right(const LatentProblem& p, const Results& results, Workspace& shared) {
  const int thread = thread_in_group();
  const auto finish_reading = [&] {
    const float2 factors = shared.letter.factors[thread / 4];
    shared.letter_slot.emptied().arrive();
    ++shared.letter_slot.use;
    return factors;
  };

  for (int item = first_item(p); item >= 0; item -= gridDim.x) {
    float sums[kHalf / 2] = {};
    for (int tiles = uniform(p.list(item).tiles()); tiles > 0; --tiles, shared.keys.advance()) {
      shared.letter_slot.await_contents();
      Fragment weights[kPanelSteps];
      unrolled<kPanelSteps>([&](int step) { weights[step] = shared.letter.weights[step][thread]; });
      rescale(sums, finish_reading());
      begin_products();
      unrolled<kPanelSteps>([&](int step) {
        Wgmma<kHalf>::add<true>(sums, weights[step],
                                shared.keys.columns_from(kLeftPanels) + step * kStepBytes);
      });
      commit_products();
      await_products();
      pin<kHalf / 2>(sums);
      shared.keys.release_right();
    }
    shared.letter_slot.await_contents();
    scale_rows(sums, finish_reading());
    write_rows<kHalf>(sums, results.values + first_row_of_warp(item) * kValueDim + kHalf,
                      kValueDim);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    attention_kernel(const __grid_constant__ LatentProblem p, const Results results) {
  Workspace shared;
  if (threadIdx.x == 0) {
    shared.query_slot.initialize(kGroupThreads, kGroupWarps);
    shared.letter_slot.initialize(kGroupThreads, kGroupThreads);
    shared.keys.initialize(kGroupWarps);
  }
  __syncthreads();
  await_inputs();

  if (const int group = group_index(); group == 0) {
    claim_registers<240>();
    weigh_and_sum_left(p, results, shared);
  } else if (group == 1) {
    claim_registers<192>();
    sum_right(p, results, shared);
  } else {
    keep_registers<72>();
    gather(p, shared);
  }
}

}  // namespace

bool has_attention(const Device& device, const Attention& attention) {
  return device.hopper() && !attention.values && attention.key_dim == kKeyDim &&
         attention.value_dim == kValueDim && attention.heads % kTile == 0;
}

void attend(const Device& device, const Attention& attention, const AttentionOutput& output) {
  const LatentProblem p(attention);
  const Grid grid{.x = std::min(p.items, device.multiprocessors()),
                  .threads = kThreads,
                  .shared_bytes = Workspace::kBytes,
                  .starts_early = true};
  launch(device, attention_kernel, grid, p,
         Results{activations(output.values), output.log_sum_exp.data<float>()});
}

}  // namespace nybble::cuda::hopper
