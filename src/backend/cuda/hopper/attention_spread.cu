// Attention's forward pass for a few tokens, with the bits of attention.cu.
//
// A sum over keys cannot be cut without changing its rounding, so the work is spread in two other
// ways. A first kernel weighs all tiles side by side. A second gives each warp 16 heads and a few
// value columns, and takes it down the whole list. That one uses mma.sync, whose small shape suits
// it, and which rounds as wgmma does.

#include "backend/cuda/hopper/attention.h"
#include "backend/cuda/hopper/attention_softmax.cuh"

namespace nybble::cuda::hopper {
namespace {

/// The second kernel keeps a whole list's storage rows in shared memory.
constexpr int kLongestList = 8192;

/// What 16 heads make of one tile.
struct WeighedTile {
  alignas(16) Fragment weights[kPanelSteps][kWarp];
  Mass masses[16];
};

struct Buffers {
  WeighedTile* tiles;  ///< [rows / 16, most tiles]
  bf16* values;
  float* log_sum_exp;
};

struct WeighingSpace {
  using Keys = KeyRing<2>;
  static constexpr int kSlotsAt = kKeyTileBytes + Keys::kBytes;
  static constexpr int kBytes = kPanelAlignment + kSlotsAt + Slot::kBytes + Keys::kBarrierBytes;

  uint32_t queries = first_panel();
  Slot query_slot{{queries + kSlotsAt}};
  Keys keys{queries + kKeyTileBytes, queries + kSlotsAt + Slot::kBytes};
};

/// The sizes of a layout's tables and of the keys.
struct Bounds {
  uint32_t sequences;
  uint32_t positions;
  uint32_t rows;
};

/// Brings the block's first keys to L2 while earlier kernels still run. Those may not have written
/// what leads to the keys yet, so it is only a guess: nothing read here is trusted, or kept in L1.
__device__ void guess_keys(const LatentProblem& p, const Bounds& bounds) {
  const int token = blockIdx.x / p.token_items;
  const int place = min(static_cast<int>(blockIdx.y * kTile + threadIdx.x / 4), p.top_k - 1);
  const uint32_t sequence = __ldcg(p.layout.sequences + token);
  const uint32_t last = __ldcg(p.layout.positions + token);
  const uint32_t position =
      p.selection != nullptr ? __ldcg(p.selection + int64_t{token} * p.top_k + place) : place;
  if (sequence >= bounds.sequences || position >= bounds.positions || position > last) {
    return;
  }
  const uint32_t page = position >> p.layout.page_bits;
  const uint32_t row = __ldcg(p.layout.pages + sequence * p.layout.most_pages + page) + position -
                       (page << p.layout.page_bits);
  for (int panel = threadIdx.x % 4; row < bounds.rows && panel < kKeyPanels; panel += 4) {
    prefetch_line(p.keys + int64_t{row} * kKeyDim + panel * kTile);
  }
}

/// The grid is [items, blocks that take an item's tiles in turn]. One group weighs, one gathers.
__global__ void __launch_bounds__(2 * kGroupThreads, 1)
    weigh_kernel(const __grid_constant__ LatentProblem p, const Buffers buffers,
                 const Bounds bounds) {
  guess_keys(p, bounds);
  WeighingSpace shared;
  if (threadIdx.x == 0) {
    shared.query_slot.initialize(kGroupThreads, kGroupWarps);
    shared.keys.initialize(kGroupWarps);
  }
  __syncthreads();
  await_inputs();

  const int item = blockIdx.x;
  const int first = blockIdx.y;
  const KeyList list = p.list(item);
  if (group_index() == 1) {
    copy_item<kKeyDim>(p.queries, item, shared.queries);
    shared.query_slot.filled.arrive_after_copies();
    for (int index = first; index < list.tiles(); index += gridDim.y) {
      shared.keys.gather(p, list, index);
    }
    finish_copies();
    return;
  }

  WeighedTile* own = buffers.tiles + (item * kGroupWarps + warp_index()) * p.most_tiles;
  const int tiles = uniform(list.tiles());
  float dots[kTile / 2] = {};
  shared.query_slot.await_contents();
  for (int index = first; index < tiles; index += gridDim.y, shared.keys.advance()) {
    shared.keys.dot_products<kKeyPanels>(shared.queries, dots);
    shared.keys.release_left();
    shared.keys.release_right();
    TileSoftmax tile(dots, list.length - index * kTile, p.scale);
    unrolled<kPanelSteps>(
        [&](int step) { own[index].weights[step][lane_index()] = tile.weigh(step); });
    unrolled<2>([&](int row) {
      const Mass mass = tile.mass(row);
      if (lane_index() % 4 == 0) {
        own[index].masses[Square::row(2 * row)] = mass;
      }
    });
  }
}

/// A summing block has `kDown` by two warps of 16 heads and `kWidth` columns, and eight that
/// copy. It has room for `kStages` stages of `kStageTiles` tiles.
template <int kDown, int kWidth, int kStageTiles, int kStages>
class Summing {
 public:
  static constexpr int kColumns = 2 * kWidth;
  static constexpr int kSummers = 2 * kDown * kWarp;
  static constexpr int kCopiers = 256;

  /// [blocks across the values, blocks down the rows]
  static Grid grid(const LatentProblem& p) {
    return {.x = kValueDim / kColumns,
            .y = p.items * kGroupWarps / kDown,
            .threads = kSummers + kCopiers,
            .shared_bytes = kStages * kStageBytes + p.most_tiles * kTile * 4,
            .starts_early = true};
  }

  __device__ Summing(const LatentProblem& p, const Buffers& buffers)
      : p_(p), buffers_(buffers), list_(p.list(blockIdx.y * kDown / kGroupWarps)) {}

  __device__ void run() {
    // The weighing kernel has waited for all before it, so only its own results are yet to come.
    find_keys();
    const bool copies = uniform(threadIdx.x) >= kSummers;
    for (int stage = 0; copies && stage < kStages - 1; ++stage) {
      copy_values(stage);
    }
    await_inputs_briefly();
    for (int stage = 0; copies && stage < kStages - 1; ++stage) {
      copy_weights(stage);
    }

    for (int stage = 0; stage * kStageTiles < list_.tiles(); ++stage) {
      await_copies<kStages - 2>();
      if (copies) {
        copy_values(stage + kStages - 1);
        copy_weights(stage + kStages - 1);
      } else if (tiles_in(stage) == kStageTiles) {
        unrolled<kStageTiles>([&](int tile) { add_tile(stage, tile); });
      } else {
#pragma unroll 1
        for (int tile = 0; tile < tiles_in(stage); ++tile) {
          add_tile(stage, tile);
        }
      }
    }
    if (!copies) {
      write();
    }
  }

 private:
  static constexpr int kRunBytes = kStageTiles * sizeof(WeighedTile);
  static constexpr int kStageBytes =
      kDown * kRunBytes + PaddedTile::bytes(kStageTiles * kTile, kColumns);

  __device__ static int* key_rows() {
    return shared_pointer<int>(dynamic_shared() + kStages * kStageBytes);
  }

  /// The stage's weighed tiles of the block's `down`-th 16 heads.
  __device__ static uint32_t run_at(int stage, int down) {
    return dynamic_shared() + stage % kStages * kStageBytes + down * kRunBytes;
  }

  __device__ static PaddedTile values(int stage) { return {run_at(stage, kDown), kColumns}; }

  __device__ int tiles_in(int stage) const {
    return min(list_.tiles() - stage * kStageTiles, kStageTiles);
  }

  /// A thread's lookups are all in flight at once, for a list of up to 2,048 keys.
  __device__ void find_keys() const {
    constexpr int kThreads = kSummers + kCopiers;
    constexpr int kAtOnce = pieces(2048, kThreads);
    const Pages pages(p_.layout, list_.sequence);
    for (int first = threadIdx.x; first < p_.most_tiles * kTile; first += kAtOnce * kThreads) {
      int found[kAtOnce];
      unrolled<kAtOnce>([&](int i) { found[i] = p_.key_position(list_, first + i * kThreads); });
      unrolled<kAtOnce>(
          [&](int i) { found[i] = pages.row(first + i * kThreads < list_.length ? found[i] : 0); });
      unrolled<kAtOnce>([&](int i) {
        if (first + i * kThreads < list_.length) {
          key_rows()[first + i * kThreads] = found[i];
        }
      });
    }
    __syncthreads();
  }

  __device__ void copy_values(int stage) const {
    if (tiles_in(stage) <= 0) {
      return;
    }
    constexpr int kInRow = kColumns / 8;
    constexpr int kRowsAtOnce = kCopiers / kInRow;
    const int first = (threadIdx.x - kSummers) / kInRow;
    const int col = threadIdx.x % kInRow * 8;
    const bf16* from = p_.keys + blockIdx.x * kColumns + col;
    constexpr int kOwnRows = kStageTiles * kTile / kRowsAtOnce;
    int rows[kOwnRows];
    unrolled<kOwnRows>([&](int i) {
      const int place = stage * kStageTiles * kTile + i * kRowsAtOnce + first;
      rows[i] = place < list_.length ? key_rows()[place] : -1;
    });
    unrolled<kOwnRows>([&](int i) {
      copy_async<16>(values(stage).at(i * kRowsAtOnce + first, 2 * col),
                     from + int64_t{max(rows[i], 0)} * kKeyDim, rows[i] >= 0);
    });
  }

  __device__ void copy_weights(int stage) const {
    const int bytes = tiles_in(stage) * static_cast<int>(sizeof(WeighedTile));
    const int first = 16 * (threadIdx.x - kSummers);
    unrolled<kDown>([&](int down) {
      const WeighedTile* run =
          buffers_.tiles + (blockIdx.y * kDown + down) * p_.most_tiles + stage * kStageTiles;
      const uint8_t* from = opaque(reinterpret_cast<const uint8_t*>(run) + first);
#pragma unroll
      for (int byte = 0; byte < kRunBytes; byte += 16 * kCopiers) {
        if (first + byte < bytes) {
          copy_async<16>(run_at(stage, down) + first + byte, from + byte, true);
        }
      }
    });
    commit_copies();
  }

  __device__ void add_tile(int stage, int index) {
    const WeighedTile& tile = shared_pointer<WeighedTile>(run_at(stage, warp_index() / 2))[index];
    const Mass first = tile.masses[Square::row(0)];
    const Mass second = tile.masses[Square::row(2)];
    scale_rows(sums_, softmax_.open_tile(first.peak, second.peak));
    unrolled<kPanelSteps>([&](int step) {
      const Fragment weights = softmax_.fit(tile.weights[step][lane_index()]);
      unrolled<kWidth / 16>([&](int square) {
        const Fragment right = right_by_columns(values(stage), index * kTile + 16 * step,
                                                warp_index() % 2 * kWidth + 16 * square);
        multiply_add(sums_ + Square::kSize * square, weights, right[0], right[1]);
        multiply_add(sums_ + Square::kSize * square + 4, weights, right[2], right[3]);
      });
    });
    softmax_.close_tile(first, second);
  }

  __device__ void write() {
    const int row = 16 * (blockIdx.y * kDown + warp_index() / 2);
    const int col = blockIdx.x * kColumns + warp_index() % 2 * kWidth;
    scale_rows(sums_, softmax_.normalizers());
    write_rows<kWidth>(sums_, buffers_.values + row * kValueDim + col, kValueDim);
    if (col == 0) {
      softmax_.write_log_sum_exp(buffers_.log_sum_exp + row);
    }
  }

  const LatentProblem& p_;
  const Buffers& buffers_;
  KeyList list_;
  ListSoftmax softmax_;
  float sums_[kWidth / 2] = {};
};

template <typename Block>
__global__ void __launch_bounds__(Block::kSummers + Block::kCopiers, 1)
    sum_kernel(const __grid_constant__ LatentProblem p, const __grid_constant__ Buffers buffers) {
  Block(p, buffers).run();
}

/// Uses these blocks if each gets a multiprocessor, and otherwise tries the larger ones.
template <typename Block, typename... Larger>
void launch_sums(const Device& device, const LatentProblem& p, const Buffers& buffers) {
  const Grid grid = Block::grid(p);
  if constexpr (sizeof...(Larger) > 0) {
    if (grid.x * grid.y > device.multiprocessors()) {
      launch_sums<Larger...>(device, p, buffers);
      return;
    }
  }
  launch(device, sum_kernel<Block>, grid, p, buffers);
}

}  // namespace

bool worth_spreading(const Device& device, const Attention& attention) {
  const LatentProblem p(attention);
  return 8 * p.items <= device.multiprocessors() && p.most_tiles > 1 &&
         p.most_tiles * kTile <= kLongestList;
}

void attend_spread(const Device& device, const Attention& attention,
                   const AttentionOutput& output) {
  const LatentProblem p(attention);
  const Tensor tiles = device.scratch<WeighedTile>(p.items * kGroupWarps * p.most_tiles);
  const Buffers buffers{tiles.data<WeighedTile>(), activations(output.values),
                        output.log_sum_exp.data<float>()};
  const Grid weighing{.x = p.items,
                      .y = std::clamp(device.multiprocessors() / p.items, 1, p.most_tiles),
                      .threads = 2 * kGroupThreads,
                      .shared_bytes = WeighingSpace::kBytes,
                      .starts_early = true};
  const KeyLayout& layout = attention.layout;
  const Bounds bounds{
      static_cast<uint32_t>(layout.pages.rows()),
      static_cast<uint32_t>(std::min(layout.max_keys, layout.pages.cols() * layout.page_size)),
      static_cast<uint32_t>(attention.keys.rows())};
  launch(device, weigh_kernel, weighing, p, buffers, bounds);
  launch_sums<Summing<1, 16, 4, 4>, Summing<2, 16, 4, 4>, Summing<2, 32, 4, 3>,
              Summing<4, 32, 2, 4>>(device, p, buffers);
}

}  // namespace nybble::cuda::hopper
