// The second sweep of attention_gradient.cuh: a dense product, whose sum runs over tokens' heads.
//
// A block takes 256 consecutive keys, three panels of their gradient, and a share of the tokens
// that can see them. Each item is two turns: the scores' gradients meet the queries, and the
// weights meet the output's gradient. Three groups of warps take a panel each, and the first two
// also gather one kind of turn each, with zeros for keys that the token did not select. A last
// kernel adds up the shares.

#include "backend/cuda/hopper/attention_gradient.cuh"
#include "backend/cuda/hopper/tensor_map.h"

namespace nybble::cuda::hopper {
namespace {

constexpr int kBlockKeys = 256;
constexpr int kBlockPanels = 3;
constexpr int kBlocksAcross = kKeyPanels / kBlockPanels;
constexpr int kThreads = kBlockPanels * kGroupThreads;
constexpr int kStages = 4;
constexpr int kBundleKeys = 16;

/// Where a token's list has some 16 consecutive keys.
struct alignas(8) Bundle {
  int first_place;
  uint32_t listed;  ///< a bit a key
};

struct Sweep {
  CUtensorMap queries;
  CUtensorMap doutput;
  Records records;
  int first_key;    ///< keys are counted as rows of the batch
  int lead;         ///< as in KeyGradients
  int keys;         ///< a multiple of kBlockKeys
  Bundle* bundles;  ///< [the span's tokens, keys / 16]
  float* shares;    ///< [shares, keys, kKeyDim]
};

/// The shared memory of one turn: the block's panels of an item's vectors, and the keys' records.
class Stage {
 public:
  using RecordTile = FixedTile<kBlockKeys, 2 * kTile>;
  static constexpr int kVectorBytes = kBlockPanels * Panel::kBytes;
  static constexpr int kBytes = kVectorBytes + RecordTile::kBytes;
  static constexpr int kAllBytes = kPanelAlignment + kStages * (kBytes + Slot::kBytes);

  __device__ explicit Stage(uint32_t turn) : turn_(turn) {}

  __device__ uint32_t vectors(int panel) const {
    return first_panel() + turn_ % kStages * kBytes + panel * Panel::kBytes;
  }

  __device__ RecordTile records() const { return {vectors(kBlockPanels)}; }

  __device__ Slot slot() const {
    return {{first_panel() + kStages * kBytes + turn_ % kStages * Slot::kBytes}, turn_ / kStages};
  }

 private:
  uint32_t turn_;
};

/// The block's share of the span's items that can see any of its keys.
__device__ Range own_items(const LatentProblem& p, const Sweep& sweep) {
  const Range span = sweep.records.tokens;
  const int first_token = sweep.first_key - sweep.lead + static_cast<int>(blockIdx.y) * kBlockKeys;
  const int last_sequence = p.layout.sequences[max(min(first_token + kBlockKeys, span.end) - 1, 0)];
  const int begin = max(span.begin, first_token);
  const int count = max(min(span.end, p.layout.offsets[last_sequence + 1]) - begin, 0);
  const auto boundary = [&](int share) {
    return uniform(begin + count * share / static_cast<int>(gridDim.z)) * p.token_items;
  };
  return {boundary(blockIdx.z), boundary(blockIdx.z + 1)};
}

/// A group's part in gathering: the even turns for the first group, and the odd for the second.
class Gatherer {
 public:
  __device__ Gatherer(const LatentProblem& p, const Sweep& sweep, Range items, int group)
      : p_(p), sweep_(sweep), items_(items), group_(group), next_(bundle_of(items.begin)) {}

  /// Call it for every turn in order.
  __device__ void gather(int turn) {
    const int item = items_.begin + turn / 2;
    if (turn % 2 != group_ || item >= items_.end) {
      return;
    }
    const Stage stage(turn);
    stage.slot().await_room();
    if (uniform(warp_in_group()) == 0 && elected()) {
      copy_vectors(stage, item);
    }
    copy_records(stage.records(), item, next_);
    stage.slot().filled.arrive_after_copies();
    next_ = bundle_of(item + 1);
    __syncwarp();
  }

 private:
  /// Eight threads copy the records of each bundle.
  __device__ Bundle bundle_of(int item) const {
    const int token = item / p_.token_items - sweep_.records.tokens.begin;
    const int own = blockIdx.y * (kBlockKeys / kBundleKeys) + thread_in_group() / 8;
    return item < items_.end ? sweep_.bundles[token * (sweep_.keys / kBundleKeys) + own] : Bundle{};
  }

  __device__ void copy_vectors(const Stage& stage, int item) const {
    const Barrier landed = stage.slot().filled;
    landed.arrive_expecting(Stage::kVectorBytes);
    unrolled<kBlockPanels>([&](int panel) {
      copy_box(stage.vectors(panel), group_ == 0 ? sweep_.queries : sweep_.doutput,
               (blockIdx.x * kBlockPanels + panel) * kTile, item * kTile, 0, landed);
    });
  }

  __device__ void copy_records(const Stage::RecordTile& tile, int item, Bundle bundle) const {
    const Records& records = sweep_.records;
    const uint8_t* from =
        opaque((group_ == 0 ? records.dscores : records.weights) + records.offset(p_, item));
    const int byte = thread_in_group() % 8 * 16;
    const int first_row = thread_in_group() / 8 * kBundleKeys;
    int place = bundle.first_place;
    unrolled<kBundleKeys>([&](int key) {
      const bool listed = (bundle.listed >> key & 1) != 0;
      copy_async<16>(tile.at(key, byte) + first_row * 2 * kTile, from + Panel{0}.at(place, byte),
                     listed);
      place += listed ? 1 : 0;
    });
  }

  const LatentProblem& p_;
  const Sweep& sweep_;
  Range items_;
  int group_;
  Bundle next_;
};

/// The sums have a row for each of the panel's columns, and a column for each key.
__device__ void add_turn(const Stage& stage, int group, float (&sums)[kBlockKeys / 2]) {
  const SharedOperand vectors = SharedOperand::at(stage.vectors(group));
  const SharedOperand records = SharedOperand::at(stage.records().base);
  pin<kBlockKeys / 2>(sums);
  begin_products();
  unrolled<kPanelSteps>([&](int step) {
    Wgmma<kBlockKeys>::add<true, false>(sums, vectors + step * kStepBytes, records + step * 32);
  });
  commit_products();
  await_products();
  pin<kBlockKeys / 2>(sums);
}

/// The grid is [blocks across the columns, blocks of keys, shares of the tokens].
__global__ void __launch_bounds__(kThreads, 1)
    key_gradient_kernel(const __grid_constant__ LatentProblem p,
                        const __grid_constant__ Sweep sweep) {
  if (threadIdx.x < kStages) {
    Stage(threadIdx.x).slot().initialize(kGroupThreads + 1, kBlockPanels * kGroupWarps);
    publish_to_async_units();
  }
  const Range items = own_items(p, sweep);
  const int group = group_index();
  const int panel = blockIdx.x * kBlockPanels + group;
  Gatherer gatherer(p, sweep, items, group);
  __syncthreads();

#pragma unroll 1
  for (int turn = 0; turn < kStages - 1; ++turn) {
    gatherer.gather(turn);
  }
  float sums[kBlockKeys / 2] = {};
#pragma unroll 1
  for (int turn = 0; turn < 2 * (items.end - items.begin); ++turn) {
    const Stage stage(turn);
    stage.slot().await_contents();
    if (turn % 2 == 0 || panel < kValuePanels) {
      add_turn(stage, group, sums);
    }
    stage.slot().release();
    gatherer.gather(turn + kStages - 1);
  }

  const int64_t first_key = int64_t{blockIdx.z} * sweep.keys + blockIdx.y * kBlockKeys;
  float* own = sweep.shares + (first_key + Square::col(0)) * kKeyDim + panel * kTile +
               16 * warp_in_group() + Square::row(0);
  unrolled<kBlockKeys / 8, 4>([&](int eight, int i) {
    own[(8 * eight + i % 2) * kKeyDim + i / 2 * 8] = sums[4 * eight + i];
  });
}

/// The places in a list, which rises, of the 16 positions from `first`.
__device__ Bundle find_bundle(const KeyList& list, int first) {
  int low = 0;
  int high = min(list.length, first);
  while (low < high) {
    const int middle = (low + high) / 2;
    if (list.position(middle) < first) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  Bundle bundle{low, 0};
  for (int place = low; place < list.length && list.position(place) < first + kBundleKeys;
       ++place) {
    bundle.listed |= 1U << (list.position(place) - first);
  }
  return bundle;
}

void find_bundles(const Device& device, const LatentProblem& p, const Sweep& sweep) {
  const Range span = sweep.records.tokens;
  const int across = sweep.keys / kBundleKeys;
  const int first_key = sweep.first_key;
  Bundle* bundles = sweep.bundles;
  for_each(device, int64_t{span.end - span.begin} * across, [=] __device__(int64_t index) {
    const int token = span.begin + static_cast<int>(index / across);
    const int key = first_key + static_cast<int>(index % across) * kBundleKeys;
    const KeyList list = p.list_of_token(token);
    bundles[index] = find_bundle(list, key - p.layout.key_row(list.sequence, 0));
  });
}

void add_shares(const Device& device, const Sweep& sweep, int count,
                const KeyGradients& gradients) {
  const Range tokens = sweep.records.tokens;
  const Range span{tokens.begin + sweep.lead, tokens.end + sweep.lead};
  const int64_t first_key = sweep.first_key;
  const int64_t share_size = int64_t{sweep.keys} * kKeyDim;
  const float* shares = sweep.shares;
  for_each_pack(device, {span.end - first_key, kKeyDim}, [=] __device__(Place at) {
    const int64_t index = first_key * kKeyDim + at.index;
    Pack sum = first_key + at.row < span.begin ? load(gradients.sums + index, kPack) : Pack{};
    for (int share = 0; share < count; ++share) {
      sum = sum + load(shares + share * share_size + at.index, kPack);
    }
    store(gradients.sums + index, kPack, sum);
    store(gradients.rounded + index, kPack, sum);
  });
}

/// The number of shares that ends soonest. A block costs about four tokens more than its own.
int count_shares(const Device& device, int blocks, int tokens) {
  constexpr int kMostWaves = 6;
  const int width = device.multiprocessors();
  const auto cost = [&](int shares) {
    return pieces(blocks * shares, width) * (pieces(tokens, shares) + 4);
  };
  int best = 1;
  for (int shares = 2; blocks * shares <= kMostWaves * width; ++shares) {
    best = cost(shares) < cost(best) ? shares : best;
  }
  return best;
}

CUtensorMap map_items(const LatentProblem& p, const bf16* matrix, int width) {
  const int64_t rows = int64_t{p.items} * kTile;
  return map_boxes({.start = matrix,
                    .cols = width,
                    .rows = rows,
                    .row_stride = width,
                    .matrix_stride = rows * width},
                   kTile);
}

}  // namespace

void add_key_gradients(const Device& device, const LatentProblem& p, const Records& records,
                       const KeyGradients& gradients) {
  const Range span = records.tokens;
  const int tokens = span.end - span.begin;
  const int first_key = std::max(gradients.lead + span.begin + 1 - gradients.longest_sequence, 0);
  const int key_blocks = pieces(gradients.lead + span.end - first_key, kBlockKeys);
  const int keys = key_blocks * kBlockKeys;
  const int count = count_shares(device, kBlocksAcross * key_blocks,
                                 std::min(tokens, gradients.longest_sequence + kBlockKeys));

  const Tensor bundles = device.scratch<Bundle>(int64_t{tokens} * keys / kBundleKeys);
  const Tensor shares = device.scratch<float>(int64_t{count} * keys * kKeyDim);
  const Sweep sweep{.queries = map_items(p, p.queries, kKeyDim),
                    .doutput = map_items(p, gradients.doutput, kValueDim),
                    .records = records,
                    .first_key = first_key,
                    .lead = gradients.lead,
                    .keys = keys,
                    .bundles = bundles.data<Bundle>(),
                    .shares = shares.data<float>()};
  const Grid grid{.x = kBlocksAcross,
                  .y = key_blocks,
                  .z = count,
                  .threads = kThreads,
                  .shared_bytes = Stage::kAllBytes};
  find_bundles(device, p, sweep);
  launch(device, key_gradient_kernel, grid, p, sweep);
  add_shares(device, sweep, count, gradients);
}

}  // namespace nybble::cuda::hopper
