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

void choose_tiles(Plan& plan, int multiprocessors) {
  const int64_t wanted = wanted_tokens(plan);
  const int wide_tokens = wide_tile_tokens(plan, multiprocessors);
  if (wanted > kPaired.most_tokens && plan.strips > kPaired.strips &&
      3 * expected_items(plan, kWide, wide_tokens) >= 2 * int64_t{multiprocessors}) {
    plan.shape = kWide;
    plan.tile_tokens = wide_tokens;
    return;
  }
  const auto tokens = static_cast<unsigned>(std::clamp<int64_t>(wanted, 8, kPaired.most_tokens));
  plan.tile_tokens = static_cast<int>(std::bit_ceil(tokens));
  const bool fills = expected_items(plan, kPaired, plan.tile_tokens) >= multiprocessors;
  plan.shape = fills && plan.strips > 1 ? kPaired : kNarrow;
}

void lay_out_shared_memory(Plan& plan, int budget) {
  const int strips = plan.shape.all_strips();
  const int weight_bytes = std::max(strips * (plan.packed() ? kTileBytes : kBf16TileBytes),
                                    plan.has_side_terms ? kBf16TileBytes : 0);
  const int schedule_bytes = 8 * (plan.experts + 1);
  constexpr int kBarrierBytes = 16;
  plan.stage_bytes = plan.tile_tokens * kTokenBytes + (weight_bytes + 1023) / 1024 * 1024;
  plan.stages = std::min(
      (budget - strips * kResultBytes - schedule_bytes) / (plan.stage_bytes + kBarrierBytes), 8);
  plan.results_offset = plan.stages * plan.stage_bytes;
  plan.barriers_offset = plan.results_offset + strips * kResultBytes;
  plan.schedule_offset = plan.barriers_offset + plan.stages * kBarrierBytes;
  plan.shared_bytes = plan.schedule_offset + schedule_bytes;
}

}  // namespace

void divide_work(const Device& device, Plan& plan) {
  choose_tiles(plan, device.multiprocessors());
  const int sharing = plan.shape == kWide ? 1 : 2;
  // The host does not know the experts' shares, so it allows for the worst.
  const int64_t most_tiles =
      plan.experts > 0 ? Load(plan).parts + (plan.rows - Load(plan).parts) / plan.tile_tokens
                       : plan.heads * ceil_div(plan.rows, plan.tile_tokens);
  const int64_t most_items = most_tiles * ceil_div(plan.strips, plan.shape.all_strips());
  plan.blocks = static_cast<int>(std::min(most_items, int64_t{sharing} * device.multiprocessors()));
  constexpr int kReserved = 1024;  // of each block's shared memory
  lay_out_shared_memory(plan, (device.shared_bytes() + kReserved) / sharing - kReserved);
}

}  // namespace nybble::cuda::hopper
