// How a product's work is divided among blocks. No choice here changes the result's bits.

#include "backend/cuda/hopper/product_plan.h"

#include <algorithm>
#include <bit>

namespace nybble::cuda::hopper {
namespace {

/// The parts that have rows, at most, and their rows on average.
struct Load {
  int64_t parts;
  int64_t rows;

  explicit Load(const Plan& plan)
      : parts(plan.experts > 0 ? std::min(plan.experts, plan.rows) : plan.heads),
        rows(plan.experts > 0 ? ceil_div(plan.rows, parts) : plan.rows) {}
};

int64_t expected_items(const Plan& plan, BlockShape shape, int tile_tokens) {
  const Load load(plan);
  return load.parts * ceil_div(load.rows, tile_tokens) * ceil_div(plan.strips, shape.all_strips());
}

/// Experts' shares vary, so their tiles leave room for twice the mean and more.
int64_t wanted_tokens(const Plan& plan) {
  const Load load(plan);
  return plan.experts > 0 ? std::min<int64_t>(2 * load.rows + 4, plan.rows) : plan.rows;
}

/// The tile that makes the last round of items end soonest.
int wide_tile_tokens(const Plan& plan, int multiprocessors) {
  if (plan.experts > 0) {
    return static_cast<int>(
        std::min<int64_t>(ceil_div(wanted_tokens(plan), 16) * 16, kWide.most_tokens));
  }
  constexpr int kOverhead = 32;  // an item's fixed costs, in tokens
  const auto time = [&](int tokens) {
    return ceil_div(expected_items(plan, kWide, tokens), multiprocessors) * (tokens + kOverhead);
  };
  int best = kWide.most_tokens;
  for (int tokens = best - 16; tokens >= 64; tokens -= 16) {
    best = time(tokens) < time(best) ? tokens : best;
  }
  return best;
}

int power_of_two_tokens(const Plan& plan, BlockShape shape) {
  const int64_t tokens = std::clamp<int64_t>(wanted_tokens(plan), 8, shape.most_tokens);
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(tokens)));
}

/// The largest blocks that keep the GPU busy.
void choose_shape(Plan& plan, int multiprocessors) {
  const int wide_tokens = wide_tile_tokens(plan, multiprocessors);
  const int paired_tokens = power_of_two_tokens(plan, kPaired);
  const bool few = wanted_tokens(plan) <= kPaired.most_tokens;
  if (!few && plan.strips > 1 &&
      3 * expected_items(plan, kWide, wide_tokens) >= 2 * int64_t{multiprocessors}) {
    plan.shape = kWide;
    plan.tile_tokens = wide_tokens;
  } else if (few && plan.strips > 1 &&
             expected_items(plan, kPaired, paired_tokens) >= multiprocessors) {
    plan.shape = kPaired;
    plan.tile_tokens = paired_tokens;
  } else {
    plan.shape = kNarrow;
    plan.tile_tokens = power_of_two_tokens(plan, kNarrow);
  }
}

/// The host does not know the experts' shares, so it allows for the worst.
int64_t most_items(const Plan& plan) {
  const int64_t parts = Load(plan).parts;
  const int64_t tiles = plan.experts > 0 ? parts + (plan.rows - parts) / plan.tile_tokens
                                         : parts * ceil_div(plan.rows, plan.tile_tokens);
  return tiles * plan.items_in_tile;
}

/// Gives a block its share of a multiprocessor's shared memory.
void lay_out_stages(const Device& device, Plan& plan, int sharing) {
  constexpr int kReserved = 1024;  // of each block's share
  constexpr int kBarrierBytes = 16;
  const int strips = plan.shape.all_strips();
  const int slices = plan.shape.slices(plan.packed());
  const int weight_bytes = std::max(strips * slices * (plan.packed() ? kTileBytes : kBf16TileBytes),
                                    plan.has_side_terms ? kBf16TileBytes : 0);
  const int schedule_bytes = 8 * (plan.experts + 1);
  const int room = (device.shared_bytes() + kReserved) / sharing - kReserved -
                   strips * kResultBytes - schedule_bytes;
  plan.tokens_offset = static_cast<int>(ceil_div(weight_bytes, 1024) * 1024);
  plan.stage_bytes = plan.tokens_offset + slices * plan.tile_tokens * kTokenBytes;
  plan.stages = room / (plan.stage_bytes + kBarrierBytes);
  plan.results_offset = plan.stages * plan.stage_bytes;
  plan.barriers_offset = plan.results_offset + strips * kResultBytes;
  plan.schedule_offset = plan.barriers_offset + plan.stages * kBarrierBytes;
  plan.shared_bytes = plan.schedule_offset + schedule_bytes;
}

}  // namespace

void divide_work(const Device& device, Plan& plan) {
  choose_shape(plan, device.multiprocessors());
  plan.tile_reciprocal = static_cast<uint32_t>(ceil_div(int64_t{1} << 32, plan.tile_tokens));
  plan.items_in_tile = static_cast<int>(ceil_div(plan.strips, plan.shape.all_strips()));
  // A box is a whole tile, which most experts of a small batch would leave nearly empty.
  const bool gathers = std::ranges::any_of(plan.terms, &PlannedTerm::rows);
  plan.boxed_tokens = !gathers && (plan.experts == 0 || Load(plan).rows >= 64);

  // With few blocks, half of the memory is left for the next kernel to start in.
  constexpr int kFewestStages = 4;
  const int64_t items = most_items(plan);
  int sharing = std::min(plan.shape.sharing, items > 2 * int64_t{device.multiprocessors()} ? 3 : 2);
  lay_out_stages(device, plan, sharing);
  while (plan.stages < kFewestStages && sharing > 1) {
    lay_out_stages(device, plan, --sharing);
  }
  plan.blocks = static_cast<int>(std::min(items, int64_t{sharing} * device.multiprocessors()));
}

}  // namespace nybble::cuda::hopper
