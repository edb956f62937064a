// Attention's backward pass. attention_tiles.cuh says which rows and keys a block takes.
//
// Each step recomputes the weights and the scores' gradients. The queries' gradients stay in the
// block's registers. A key is read by many blocks, so its gradient is summed in 64-bit fixed point,
// where the order of additions does not matter. Each sequence gets its own unit, from a bound on
// its sums that a first kernel measures; a last kernel rounds the sums to bf16.

#include "backend/cuda/attention_tiles.cuh"
#include "backend/cuda/hopper/attention.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"

namespace nybble::cuda {
namespace {

/// The largest norms in one sequence, as the bits of non-negative floats, which order like them.
struct Norms {
  unsigned doutput;
  unsigned doutput_times_query;
  unsigned value;
};

/// What a sequence's gradients are multiplied by to make integers. NaN if they are not finite.
struct Units {
  float key;
  float value;
};

struct Backward {
  const bf16* output;
  const float* log_sum_exp;
  const bf16* doutput;
  bf16* dqueries;
  float* deltas;  ///< [tokens * heads]: output · doutput
  Norms* norms;   ///< [sequences]
  /// [keys * key heads, sum_cols]: a key's columns and then, unless latent, its value's. Each
  /// eight are stored even ones first, so that four lanes' additions fill a 32-byte sector.
  unsigned long long* sums;
  int sum_cols;
  int lead;  ///< the keys before the first query's own
};

/// The power of two that takes `bound` to just under 2^60.
__device__ float unit_for(float bound) {
  return isfinite(bound) ? scalbnf(1, 59 - ilogbf(fmaxf(bound, 0x1p-60F))) : NAN;
}

/// Weights are at most one, and the output is a mean of values. So a row adds at most |doutput| to
/// a value's gradient, and 2 scale |doutput| |value| |query| to a key's.
__device__ Units units_of(const AttentionProblem& p, const Backward& b, int sequence) {
  const Norms norms = b.norms[sequence];
  const int tokens = p.layout.offsets[sequence + 1] - p.layout.offsets[sequence];
  const float rows = static_cast<float>(tokens) * p.group();
  const float value = rows * __uint_as_float(norms.doutput);
  const float key = rows * 2 * fabsf(p.scale) * __uint_as_float(norms.doutput_times_query) *
                    __uint_as_float(norms.value);
  return p.latent() ? Units{unit_for(key + value), 0} : Units{unit_for(key), unit_for(value)};
}

__device__ float warp_dot(const bf16* a, const bf16* b, int dim) {
  float sum = 0;
  for (int col = lane_index() * kPack; col < dim; col += kWarp * kPack) {
    const Pack left = load(a + col, kPack);
    const Pack right = load(b + col, kPack);
    unrolled<kPack>([&](int i) { sum = fmaf(left[i], right[i], sum); });
  }
  return warp_reduce(sum, Plus{});
}

/// A little over the norm, so that squares too small for f32 are covered.
__device__ float warp_norm(const bf16* vector, int dim) {
  return sqrtf(warp_dot(vector, vector, dim) + 0x1p-120F);
}

/// A block a token, whose warps take its heads in turn. The first also takes its earlier keys.
__global__ void measure_kernel(const AttentionProblem p, const Backward b) {
  const int token = blockIdx.x;
  const int sequence = p.layout.sequences[token];
  const auto raise = [](unsigned& largest, float norm) {
    largest = max(largest, __float_as_uint(norm));
  };
  Norms norms{};
  for (int head = warp_index(); head < p.heads; head += kAttentionWarps) {
    const int64_t row = int64_t{token} * p.heads + head;
    const bf16* doutput = b.doutput + row * p.value_dim;
    const float delta = warp_dot(doutput, b.output + row * p.value_dim, p.value_dim);
    if (lane_index() == 0) {
      b.deltas[row] = delta;
    }
    // 0 * delta passes on a NaN in the output, which integers could not hold.
    const float norm = warp_norm(doutput, p.value_dim) + 0 * delta;
    raise(norms.doutput, norm);
    raise(norms.doutput_times_query, norm * warp_norm(p.queries + row * p.key_dim, p.key_dim));
  }
  const int64_t own_key = b.lead + token;
  const int64_t first_key = token == 0 ? own_key - p.layout.positions[0] : own_key;
  for (int64_t row = first_key * p.key_heads + warp_index(); row < (own_key + 1) * p.key_heads;
       row += kAttentionWarps) {
    const bf16* value = p.latent() ? p.keys + row * p.key_dim : p.values + row * p.value_dim;
    raise(norms.value, warp_norm(value, p.value_dim));
  }
  norms = {block_max(norms.doutput), block_max(norms.doutput_times_query), block_max(norms.value)};
  if (threadIdx.x == 0) {
    atomicMax(&b.norms[sequence].doutput, norms.doutput);
    atomicMax(&b.norms[sequence].doutput_times_query, norms.doutput_times_query);
    atomicMax(&b.norms[sequence].value, norms.value);
  }
}

/// What a row needs to turn its scores into weights and gradients.
struct RowFigures {
  float log2_sum;
  float delta;
  int visible;
};

/// A block's shared memory.
template <int kRows>
struct Tiles {
  /// Blocks of 16 rows do without a second stage, and so fit every GPU.
  static constexpr int kStages = kRows > 16 ? 2 : 1;

  struct alignas(16) Header {
    int key_rows[kChunkKeys];
    RowFigures figures[kRows];
  };

  Header& header;
  PaddedTile weights;
  PaddedTile dscores;
  PaddedTile queries;
  PaddedTile doutput;

  static int bytes(const AttentionProblem& p) {
    return sizeof(Header) + 2 * PaddedTile::bytes(kRows, kStepKeys) +
           PaddedTile::bytes(kRows, p.key_dim) + PaddedTile::bytes(kRows, p.value_dim) +
           kStages * p.stage_bytes();
  }

  __device__ explicit Tiles(const AttentionProblem& p)
      : header(*shared_pointer<Header>(dynamic_shared())),
        weights{shared_address(&header + 1), kStepKeys},
        dscores{weights.at(kRows, 0), kStepKeys},
        queries{dscores.at(kRows, 0), p.key_dim},
        doutput{queries.at(kRows, 0), p.value_dim} {}

  __device__ KeyStage stage(const AttentionProblem& p, int key) const {
    return KeyStage(p, doutput.at(kRows, 0) + key / kStepKeys % kStages * p.stage_bytes());
  }
};

/// Fills `weights` and `dscores` for the step at `key` of the chunk at `chunk`, 16 x 16 a warp.
template <int kRows>
__device__ void differentiate_step(const AttentionProblem& p, const Tiles<kRows>& tiles, int chunk,
                                   int key) {
  const int first_row = warp_index() / 2 * 16;
  const int first_col = warp_index() % 2 * 16;
  if (first_row >= kRows) {
    return;
  }
  const KeyStage stage = tiles.stage(p, key);
  Square weights =
      dot_products(tiles.queries.from_row(first_row), stage.keys.from_row(first_col), p.key_dim);
  Square dscores = dot_products(tiles.doutput.from_row(first_row), stage.values.from_row(first_col),
                                p.value_dim);
  unrolled<Square::kSize>([&](int i) {
    const RowFigures row = tiles.header.figures[first_row + Square::row(i)];
    const int place = key + first_col + Square::col(i);
    const bool seen = chunk + place < row.visible && tiles.header.key_rows[place] >= 0;
    weights[i] = seen ? exp2f(fmaf(weights[i], p.scale * kLog2E, -row.log2_sum)) : 0;
    dscores[i] = seen ? weights[i] * (dscores[i] - row.delta) * p.scale : 0;
  });
#pragma unroll
  for (int i = 0; i < Square::kSize; i += 2) {
    const int row = first_row + Square::row(i);
    const int byte = 2 * (first_col + Square::col(i));
    store_pair(shared_pointer<bf16>(tiles.weights.at(row, byte)), {weights[i], weights[i + 1]});
    store_pair(shared_pointer<bf16>(tiles.dscores.at(row, byte)), {dscores[i], dscores[i + 1]});
  }
}

/// Adds the step's part of its keys' and values' gradients. Warps take 16 columns in turn.
template <int kRows>
__device__ void add_key_gradients(const AttentionProblem& p, const Backward& b,
                                  const Tiles<kRows>& tiles, const int* key_rows, Units units) {
#pragma unroll 1
  for (int col = 16 * warp_index(); col < b.sum_cols; col += 16 * kAttentionWarps) {
    Square sums[kStepKeys / 16] = {};
    const auto add_product = [&](const PaddedTile& factors, const PaddedTile& vectors, int from) {
      unrolled<kRows / 16>([&](int k) {
        const Fragment right = right_by_columns(vectors, 16 * k, from);
        unrolled<kStepKeys / 16>(
            [&](int m) { sums[m].add_product(left_by_columns(factors, 16 * k, 16 * m), right); });
      });
    };
    const int value_col = p.latent() ? col : col - p.key_dim;
    if (col < p.key_dim) {
      add_product(tiles.dscores, tiles.queries, col);
    }
    if (value_col >= 0 && value_col < p.value_dim) {
      add_product(tiles.weights, tiles.doutput, value_col);
    }

    const float unit = col < p.key_dim ? units.key : units.value;
    unrolled<kStepKeys / 16, 2>([&](int m, int half) {
      const int64_t row = key_rows[16 * m + Square::row(2 * half)];
      if (row >= 0) {
        unsigned long long* to =
            b.sums + (row * p.key_heads + blockIdx.y) * b.sum_cols + col + lane_index() % 4;
        unrolled<2, 2>([&](int side, int odd) {
          const long long amount = __float2ll_rn(sums[m][4 * side + 2 * half + odd] * unit);
          atomicAdd(to + 8 * side + 4 * odd, static_cast<unsigned long long>(amount));
        });
      }
    });
  }
}

/// The grid is [tiles, key heads].
template <int kRows, int kStrips>
__global__ void __launch_bounds__(kAttentionThreads)
    attention_gradient_kernel(const __grid_constant__ AttentionProblem p,
                              const __grid_constant__ Backward b) {
  const QueryTile tile(p, kRows);
  if (tile.empty()) {
    return;
  }
  const Tiles<kRows> tiles(p);
  tile.fetch(tiles.queries, kRows, p.queries);
  tile.fetch(tiles.doutput, kRows, b.doutput);
  if (const int row = threadIdx.x; row < kRows) {
    const int64_t index = tile.index(row);
    tiles.header.figures[row] = index < 0 ? RowFigures{}
                                          : RowFigures{b.log_sum_exp[index] * kLog2E,
                                                       b.deltas[index], tile.visible_keys(row)};
  }
  const Units units = units_of(p, b, tile.sequence());
  int* key_rows = tiles.header.key_rows;

  RowSums<kRows, kStrips> dqueries{};
  const int end = tile.longest_list();
  for (int chunk = 0; chunk < end; chunk += kChunkKeys) {
    const int keys = min(kChunkKeys, end - chunk);
    const auto fetch = [&](int key) {
      if (key < keys) {
        tiles.stage(p, key).fetch(p, key_rows + key);
      }
    };
    tile.find_keys(chunk, key_rows);
    fetch(0);
    for (int key = 0; key < keys; key += kStepKeys) {
      await_copies();
      if constexpr (Tiles<kRows>::kStages == 2) {
        fetch(key + kStepKeys);
      }
      differentiate_step(p, tiles, chunk, key);
      __syncthreads();
      dqueries.add_product(tiles.dscores, tiles.stage(p, key).keys, p.key_dim);
      if constexpr (Tiles<kRows>::kStages == 1) {
        __syncthreads();
        fetch(key + kStepKeys);
      }
      add_key_gradients(p, b, tiles, key_rows + key, units);
    }
  }
  dqueries.write(tile, b.dqueries, p.key_dim);
}

template <int kRows>
void launch_rows(const Device& device, const AttentionProblem& p, const Backward& b) {
  Grid grid = p.grid(kRows);
  grid.shared_bytes = Tiles<kRows>::bytes(p);
  require(grid.shared_bytes <= device.shared_bytes(), "attention heads of ", p.key_dim, " and ",
          p.value_dim, " do not fit this GPU's shared memory");
  launch(device,
         p.key_dim <= kNarrowDim && p.value_dim <= kNarrowDim
             ? attention_gradient_kernel<kRows, 1>
             : attention_gradient_kernel<kRows, kWidestKey / kNarrowDim>,
         grid, p, b);
}

void round_sums(const Device& device, const AttentionProblem& p, const Backward& b,
                const AttentionGradients& gradients) {
  bf16* dkeys = activations(gradients.keys);
  bf16* dvalues = activations(gradients.values);
  const Shape shape{gradients.keys.rows() * p.key_heads, b.sum_cols};
  for_each_pack(device, shape, [=] __device__(Place at) {
    const int token = max(static_cast<int>(at.row / p.key_heads) - b.lead, 0);
    const Units units = units_of(p, b, p.layout.sequences[token]);
    const bool of_key = at.col < p.key_dim;
    const float step = 1 / (of_key ? units.key : units.value);
    const Pack pack = make_pack([&](int i) {
      const auto sum = static_cast<long long>(b.sums[at.index + i / 2 + i % 2 * 4]);
      return static_cast<float>(sum) * step;
    });
    store(of_key ? dkeys + at.row * p.key_dim + at.col
                 : dvalues + at.row * p.value_dim + at.col - p.key_dim,
          kPack, pack);
  });
}

}  // namespace

void attend_gradient(const Device& device, const Attention& attention,
                     const AttentionOutput& output, const Tensor& doutput,
                     const AttentionGradients& gradients) {
  const int64_t tokens = attention.queries.rows();
  const int64_t keys = attention.keys.rows();
  require(keys >= tokens, "attention's gradient needs a key for each of its ", tokens,
          " queries, but has ", keys);
  if (tokens == 0) {
    device.zero(gradients.keys);
    device.zero(gradients.values);
    return;
  }
  if (hopper::has_attention(device, attention)) {
    hopper::attend_gradient(device, attention, output, doutput, gradients);
    return;
  }
  const AttentionProblem p(attention);
  const int sum_cols = p.key_dim + (p.latent() ? 0 : p.value_dim);
  const Tensor deltas = device.scratch<float>(tokens * p.heads);
  const Tensor norms = device.scratch<Norms>(attention.layout.offsets.size() - 1);
  const Tensor sums = device.scratch<unsigned long long>(keys * p.key_heads * sum_cols);
  device.zero(norms);
  device.zero(sums);
  const Backward b{.output = activations(output.values),
                   .log_sum_exp = output.log_sum_exp.data<float>(),
                   .doutput = activations(doutput),
                   .dqueries = activations(gradients.queries),
                   .deltas = deltas.data<float>(),
                   .norms = norms.data<Norms>(),
                   .sums = sums.data<unsigned long long>(),
                   .sum_cols = sum_cols,
                   .lead = static_cast<int>(keys - tokens)};

  launch(device, measure_kernel, {.x = tokens, .threads = kAttentionThreads}, p, b);
  if (p.list_rows <= 16 || Tiles<64>::bytes(p) > device.shared_bytes()) {
    launch_rows<16>(device, p, b);
  } else {
    launch_rows<64>(device, p, b);
  }
  round_sums(device, p, b, gradients);
}

}  // namespace nybble::cuda
