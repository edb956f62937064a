// How a product's work is divided among blocks. No choice here changes the result's bits.

#include "backend/cuda/hopper/product_plan.h"

#include <algorithm>
#include <bit>
#include <span>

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
  // Four stages of bf16 weights leave no room for the widest tile.
  const int most = plan.packed() ? kWide.most_tokens : kWide.most_tokens - 16;
  if (plan.experts > 0) {
    return static_cast<int>(std::min<int64_t>(ceil_div(wanted_tokens(plan), 16) * 16, most));
  }
  constexpr int kOverhead = 32;  // an item's fixed costs, in tokens
  const auto time = [&](int tokens) {
    return ceil_div(expected_items(plan, kWide, tokens), multiprocessors) * (tokens + kOverhead);
  };
  int best = most;
  for (int tokens = best - 16; tokens >= 64; tokens -= 16) {
    best = time(tokens) < time(best) ? tokens : best;
  }
  return best;
}

int power_of_two_tokens(const Plan& plan, BlockShape shape) {
  const int64_t tokens = std::clamp<int64_t>(wanted_tokens(plan), 8, shape.most_tokens);
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(tokens)));
}

void cut_strips(Plan& plan, int features) {
  plan.strip_features = features;
  plan.strips = 0;
  for (PlannedSum& sum : std::span(plan.sums, plan.sum_count)) {
    sum.first_strip = plan.strips;
    plan.strips += static_cast<int>(ceil_div(sum.features, features));
  }
}

/// One multiprocessor, or one cluster of them, can take only so many bytes a second. So a weight
/// with few strips is cut into the thinnest that leave no block without one of its own.
void thin_strips(Plan& plan, int multiprocessors) {
  if (plan.packed() || plan.transposed) {
    return;
  }
  for (int features = 8; features <= kSide; features += 8) {
    cut_strips(plan, features);
    if (expected_items(plan, kNarrow, plan.tile_tokens) <= multiprocessors) {
      break;
    }
  }
}

/// The largest blocks that keep the GPU busy.
void choose_shape(Plan& plan, int multiprocessors) {
  cut_strips(plan, kSide);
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
    if (few) {
      thin_strips(plan, multiprocessors);
    }
  }
}

/// The host does not know the experts' shares, so it allows for the worst.
int64_t most_items(const Plan& plan) {
  const int64_t parts = Load(plan).parts;
  const int64_t tiles = plan.experts > 0 ? parts + (plan.rows - parts) / plan.tile_tokens
                                         : parts * ceil_div(plan.rows, plan.tile_tokens);
  return tiles * plan.items_in_tile;
}

/// In one stage.
int joint_weight_bytes(const Plan& plan) {
  return plan.shape.all_strips() * plan.shape.slices(plan.packed()) *
         (plan.packed() ? kTileBytes : plan.bf16_tile_bytes());
}

/// Gives a block its share of a multiprocessor's shared memory.
void lay_out_stages(const Device& device, Plan& plan, int sharing) {
  constexpr int kReserved = 1024;  // of each block's share
  constexpr int kBarrierBytes = 16;
  constexpr int kMostStages = 64;
  const int strips = plan.shape.all_strips();
  const int slices = plan.shape.slices(plan.packed());
  const int weight_bytes =
      std::max(joint_weight_bytes(plan), plan.has_side_terms ? plan.bf16_tile_bytes() : 0);
  const int schedule_bytes = 8 * (plan.experts + 1);
  const int room = (device.shared_bytes() + kReserved) / sharing - kReserved -
                   std::max(strips * kResultBytes + schedule_bytes, kBf16TileBytes);
  plan.tokens_offset = static_cast<int>(ceil_div(weight_bytes, 1024) * 1024);
  plan.stage_bytes = plan.tokens_offset + slices * plan.tile_tokens * kTokenBytes;
  plan.stages = room / (plan.stage_bytes + kBarrierBytes);
  plan.stages = std::min(plan.stages, kMostStages);
  plan.results_offset = plan.stages * plan.stage_bytes;
  plan.barriers_offset = plan.results_offset + strips * kResultBytes;
  plan.schedule_offset = plan.barriers_offset + plan.stages * kBarrierBytes;
  // A thin tile is read as if it were whole.
  plan.shared_bytes =
      std::max(plan.schedule_offset + schedule_bytes, plan.results_offset + kBf16TileBytes);
}

}  // namespace

void divide_work(const Device& device, Plan& plan) {
  choose_shape(plan, device.multiprocessors());
  plan.tile_reciprocal = static_cast<uint32_t>(ceil_div(int64_t{1} << 32, plan.tile_tokens));
  plan.items_in_tile = static_cast<int>(ceil_div(plan.strips, plan.shape.all_strips()));
  // A box is a whole tile, which most experts of a small batch would leave nearly empty.
  const bool gathers = std::ranges::any_of(plan.terms, &PlannedTerm::rows);
  plan.boxed_tokens = !gathers && (plan.experts == 0 || Load(plan).rows >= 64);

  // Blocks that start early go wherever there is room, so a few must be too large to share.
  constexpr int kFewestStages = 4;
  const int64_t items = most_items(plan);
  int sharing = static_cast<int>(
      std::min<int64_t>(plan.shape.sharing, ceil_div(items, device.multiprocessors())));
  if (items > int64_t{sharing} * device.multiprocessors()) {
    sharing = std::min(sharing, 2);  // the last round is shorter with fewer, faster blocks
  }
  lay_out_stages(device, plan, sharing);
  while (plan.stages < kFewestStages && sharing > 1) {
    lay_out_stages(device, plan, --sharing);
  }
  plan.blocks = static_cast<int>(std::min(items, int64_t{sharing} * device.multiprocessors()));
  plan.settled_offsets = device.settled(plan.expert_offsets);
  plan.reads_weights_once = Load(plan).rows <= plan.tile_tokens;
}

}  // namespace nybble::cuda::hopper
