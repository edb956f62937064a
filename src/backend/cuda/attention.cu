// Attention's forward pass. attention_tiles.cuh says which rows and keys a block takes.
//
// Each step has three phases: warps make the scores, 16 x 16 each; four threads a row turn them
// into weights by the online softmax; and warps share the value columns to add the weighted values.
// Every chunk of a list starts afresh, and chunks are merged in order: by the same block in a large
// batch, and by a second kernel when a small batch gives each chunk its own block. Steps and chunks
// are fixed by places in the list, and a hidden key weighs exactly zero, so the bits do not depend
// on the batch.

#include <algorithm>
#include <numbers>

#include "backend/cuda/attention_tiles.cuh"
#include "backend/cuda/hopper/attention.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"

namespace nybble::cuda {
namespace {

/// A row's softmax over some keys: its largest score, in base two, and its weights' sum.
struct Mass {
  float peak = -1e30F;  // finite, so that a row with no keys yet needs no special case
  float sum = 0;
};

/// What earlier and later sums are multiplied by when two masses merge.
struct Merge {
  float earlier;
  float later;

  __device__ float operator()(float earlier_sum, float later_sum) const {
    return __fmaf_rn(earlier_sum, earlier, __fmul_rn(later_sum, later));
  }
};

__device__ Merge merge_into(Mass& total, const Mass& chunk) {
  const float peak = fmaxf(total.peak, chunk.peak);
  const Merge merge{exp2f(__fsub_rn(total.peak, peak)), exp2f(__fsub_rn(chunk.peak, peak))};
  total = {peak, merge(total.sum, chunk.sum)};
  return merge;
}

__device__ float log_sum_exp(const Mass& mass) {
  return __fmaf_rn(mass.peak, std::numbers::ln2_v<float>, logf(mass.sum));
}

struct Results {
  bf16* values;
  float* log_sum_exp;
  int64_t rows;         ///< tokens * heads
  float* chunk_values;  ///< [chunks, rows, value_dim] if each chunk has its own block, or null
  Mass* chunk_masses;   ///< [chunks, rows]
};

/// Shared memory of fixed size. The queries and two stages of keys follow it.
template <int kRows>
struct alignas(16) Workspace {
  float scores[kRows][kStepKeys + 4];
  uint8_t weights[PaddedTile::bytes(kRows, kStepKeys)];
  int key_rows[kChunkKeys];
  float factors[kRows];
  Merge merges[kRows];
};

template <int kRows>
int shared_bytes(const AttentionProblem& p) {
  return sizeof(Workspace<kRows>) + PaddedTile::bytes(kRows, p.key_dim) + 2 * p.stage_bytes();
}

template <int kRows>
__device__ void score_step(const PaddedTile& queries, const PaddedTile& keys,
                           Workspace<kRows>& shared) {
  const int row = warp_index() / 2 * 16;
  const int key = warp_index() % 2 * 16;
  if (row < kRows) {
    const Square dots = dot_products(queries.from_row(row), keys.from_row(key), keys.cols);
    for (int i = 0; i < Square::kSize; i += 2) {
      store_pair(&shared.scores[row + Square::row(i)][key + Square::col(i)],
                 {dots[i], dots[i + 1]});
    }
  }
}

/// Turns eight of a row's scores into weights, and notes how the row's earlier sums shrink.
/// `key_rows` and `visible` count from the step's first key.
template <int kRows>
__device__ void weigh_step(float scale, const int* key_rows, int visible, Workspace<kRows>& shared,
                           Mass& mass) {
  const int row = threadIdx.x / 4;
  const int first = threadIdx.x % 4 * kPack;
  const Pack dots = load(&shared.scores[row][first], kPack);
  const Pack scores = make_pack([&](int i) {
    const bool seen = first + i < visible && key_rows[first + i] >= 0;
    return seen ? __fmul_rn(dots[i], scale) : -INFINITY;
  });
  float peak = mass.peak;
  unrolled<kPack>([&](int i) { peak = fmaxf(peak, scores[i]); });
  peak = warp_reduce<4>(peak, Larger{});

  const Pack weights = make_pack([&](int i) { return exp2f(__fsub_rn(scores[i], peak)); });
  float sum = 0;
  unrolled<kPack>([&](int i) { sum = __fadd_rn(sum, weights[i]); });
  const float factor = exp2f(__fsub_rn(mass.peak, peak));
  mass = {peak, __fmaf_rn(mass.sum, factor, warp_reduce<4>(sum, Plus{}))};

  auto* weight_row = reinterpret_cast<bf16*>(shared.weights + PaddedTile::bytes(row, kStepKeys));
  store(weight_row + first, kPack, weights);
  if (first == 0) {
    shared.factors[row] = factor;
  }
}

/// The grid is [tiles, key heads, chunks with their own blocks].
template <int kRows, int kStrips>
__global__ void __launch_bounds__(kAttentionThreads)
    attention_kernel(const __grid_constant__ AttentionProblem p, const Results results) {
  const QueryTile tile(p, kRows);
  const bool one_chunk = results.chunk_values != nullptr;
  const int begin = blockIdx.z * kChunkKeys;
  if (tile.empty() || begin >= tile.longest_list()) {
    return;
  }
  const int end = one_chunk ? min(begin + kChunkKeys, tile.longest_list()) : tile.longest_list();

  auto& shared = *shared_pointer<Workspace<kRows>>(dynamic_shared());
  const PaddedTile weights{shared_address(shared.weights), kStepKeys};
  const PaddedTile queries{shared_address(&shared + 1), p.key_dim};
  const auto stage = [&](int key) {
    return KeyStage(p, queries.at(kRows, 0) + key / kStepKeys % 2 * p.stage_bytes());
  };
  tile.fetch(queries, kRows, p.queries);

  // Four threads keep each row's mass, and the first of them speaks for the row.
  const int own_row = threadIdx.x / 4;
  const int visible = tile.visible_keys(own_row);
  const bool speaks = own_row < kRows && threadIdx.x % 4 == 0;
  Mass total;
  RowSums<kRows, kStrips> sums{};
  Shelf<RowSums<kRows, kStrips>::kSize> earlier;

  for (int chunk = begin; chunk < end; chunk += kChunkKeys) {
    const int keys = min(kChunkKeys, end - chunk);
    tile.find_keys(chunk, shared.key_rows);
    stage(0).fetch(p, shared.key_rows);
    Mass mass;
    for (int key = 0; key < keys; key += kStepKeys) {
      await_copies();
      if (key + kStepKeys < keys) {
        stage(key + kStepKeys).fetch(p, shared.key_rows + key + kStepKeys);
      }
      score_step(queries, stage(key).keys, shared);
      __syncthreads();
      if (own_row < kRows) {
        weigh_step(p.scale * kLog2E, shared.key_rows + key, visible - chunk - key, shared, mass);
      }
      __syncthreads();
      sums.for_each([&](int, int row, float& sum) { sum = __fmul_rn(sum, shared.factors[row]); });
      sums.add_product(weights, stage(key).values, p.value_dim);
    }

    if (chunk == begin) {
      total = mass;
    } else {
      if (speaks) {
        shared.merges[own_row] = merge_into(total, mass);
      }
      __syncthreads();
      sums.for_each([&](int i, int row, float& sum) { sum = shared.merges[row](earlier[i], sum); });
    }
    if (chunk + kChunkKeys < end) {
      sums.for_each([&](int i, int, float& sum) {
        earlier[i] = sum;
        sum = 0;
      });
    }
  }

  const int64_t own_index = speaks ? tile.index(own_row) : -1;
  if (one_chunk) {
    const int64_t first = blockIdx.z * results.rows;
    sums.write(tile, results.chunk_values + first * p.value_dim, p.value_dim);
    if (own_index >= 0) {
      results.chunk_masses[first + own_index] = total;
    }
    return;
  }
  __syncthreads();
  if (own_index >= 0) {
    results.log_sum_exp[own_index] = log_sum_exp(total);
    shared.factors[own_row] = __frcp_rn(total.sum);
  }
  __syncthreads();
  sums.for_each([&](int, int row, float& sum) { sum = __fmul_rn(sum, shared.factors[row]); });
  sums.write(tile, results.values, p.value_dim);
}

void merge_chunks(const Device& device, const AttentionProblem& p, const Results& results) {
  for_each_pack(device, {results.rows, p.value_dim}, [=] __device__(Place at) {
    const int chunks = pieces(p.visible_keys(static_cast<int>(at.row / p.heads)), kChunkKeys);
    Mass total = results.chunk_masses[at.row];
    Pack sums = load(results.chunk_values + at.index, kPack);
    for (int chunk = 1; chunk < chunks; ++chunk) {
      const int64_t first = chunk * results.rows;
      const Merge merge = merge_into(total, results.chunk_masses[first + at.row]);
      const Pack later = load(results.chunk_values + first * p.value_dim + at.index, kPack);
      sums = make_pack([&](int i) { return merge(sums[i], later[i]); });
    }
    const float factor = __frcp_rn(total.sum);
    store(results.values + at.index, kPack,
          make_pack([&](int i) { return __fmul_rn(sums[i], factor); }));
    if (at.col == 0) {
      results.log_sum_exp[at.row] = log_sum_exp(total);
    }
  });
}

template <int kRows>
void launch_rows(const Device& device, const AttentionProblem& p, const Results& results,
                 int64_t chunks) {
  Grid grid = p.grid(kRows);
  grid.z = chunks;
  grid.shared_bytes = shared_bytes<kRows>(p);
  require(grid.shared_bytes <= device.shared_bytes(), "attention heads of ", p.key_dim, " and ",
          p.value_dim, " do not fit this GPU's shared memory");
  launch(device,
         p.value_dim <= kNarrowDim ? attention_kernel<kRows, 1>
                                   : attention_kernel<kRows, kWidestValue / kNarrowDim>,
         grid, p, results);
}

}  // namespace

void attend(const Device& device, const Attention& attention, const AttentionOutput& output) {
  if (attention.queries.rows() == 0) {
    return;
  }
  if (hopper::has_attention(device, attention)) {
    const bool spread = hopper::worth_spreading(device, attention);
    (spread ? hopper::attend_spread : hopper::attend)(device, attention, output);
    return;
  }
  const AttentionProblem p(attention);
  Results results{.values = activations(output.values),
                  .log_sum_exp = output.log_sum_exp.data<float>(),
                  .rows = attention.queries.rows() * p.heads};

  constexpr int64_t kMostChunkValues = int64_t{64} << 20;
  const int64_t most_keys = attention.layout.max_keys;
  const int64_t longest = attention.selection ? std::min<int64_t>(most_keys, p.top_k) : most_keys;
  const int64_t blocks = p.grid(64).x * p.key_heads;
  int64_t chunks = ceil_div(longest, kChunkKeys);
  if (blocks >= 2 * device.multiprocessors() || chunks * output.values.size() > kMostChunkValues) {
    chunks = 1;
  }
  Tensor chunk_values;
  Tensor chunk_masses;
  if (chunks > 1) {
    chunk_values = device.scratch<float>(chunks * output.values.size());
    chunk_masses = device.scratch<Mass>(chunks * results.rows);
    results.chunk_values = chunk_values.data<float>();
    results.chunk_masses = chunk_masses.data<Mass>();
  }

  const bool few_blocks = 4 * blocks * chunks <= device.multiprocessors();
  if (p.list_rows <= 16 || few_blocks || shared_bytes<64>(p) > device.shared_bytes()) {
    launch_rows<16>(device, p, results, chunks);
  } else {
    launch_rows<64>(device, p, results, chunks);
  }
  if (chunks > 1) {
    merge_chunks(device, p, results);
  }
}

}  // namespace nybble::cuda
