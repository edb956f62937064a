// y = x Wᵀ and y = x W, plain, per expert or per head.
//
// A block of four warps makes 128 features of 16, 64 or 128 tokens, while a ring of shared-memory
// stages is filled ahead of it. The depth is cut into segments by the weight's shape alone. Each
// segment is summed from zero and scaled, and the segments are added in order: by the same block
// in a large batch, and by a second kernel when a small batch gives each segment its own block.
// So the bits do not depend on the batch.

#include <algorithm>

#include "backend/cuda/kernels.h"
#include "backend/cuda/pack.cuh"
#include "backend/cuda/reduce.cuh"
#include "backend/cuda/weight_tiles.cuh"

namespace nybble::cuda {
namespace {

struct Output {
  Floats y;
  bool accumulate;

  __device__ void put(int64_t index, int count, const Pack& pack) const {
    y.store(index, count, accumulate ? pack + y.load(index, count) : pack);
  }
};

struct Problem {
  const bf16* x;
  MatrixStack weight;
  const int* expert_offsets;  ///< or null
  Output output;
  float* partials;  ///< [segments][y's elements] if each segment has its own block, or null
  float scale;
  int rows;
  int heads;
  int head_offset;
  int head_stride;
  int head_rows;  ///< of the weight
  int features;   ///< of one head
  int depth;      ///< of one head
  int segment;    ///< a multiple of every tile's depth
  int token_tiles;
};

/// The rows that a block works on, and their matrix. `count` is zero for a spare block.
struct TokenTile {
  int matrix;
  int first;
  int count;
};

/// Numbers the tiles of all experts in order. Each lane counts those of a run of experts.
template <int kTokens>
__device__ TokenTile find_expert_tile(const int* offsets, int experts, int tile) {
  const int run = pieces(experts, kWarp);
  const int begin = min(lane_index() * run, experts);
  const int end = min(begin + run, experts);
  int tiles = 0;
#pragma unroll 8
  for (int expert = begin; expert < end; ++expert) {
    tiles += pieces(offsets[expert + 1] - offsets[expert], kTokens);
  }

  int rest = tile - sum_of_earlier_lanes(tiles);
  TokenTile found{};
  for (int expert = begin; expert < end && rest >= 0 && rest < tiles; ++expert) {
    const int first = offsets[expert] + rest * kTokens;
    if (first < offsets[expert + 1]) {
      found = {expert, first, min(kTokens, offsets[expert + 1] - first)};
    }
    rest -= pieces(offsets[expert + 1] - offsets[expert], kTokens);
  }
  // At most one lane found it, and the others hold zeros.
  return {__reduce_max_sync(kAllLanes, found.matrix), __reduce_max_sync(kAllLanes, found.first),
          __reduce_max_sync(kAllLanes, found.count)};
}

/// The shared memory of one kernel: stages of tokens and weights, and in the end the results.
template <typename Weights, int kTokens>
struct Stages {
  using Tokens = FixedTile<kTokens, 2 * Weights::kDepth>;
  static constexpr int kStageBytes = Tokens::kBytes + Weights::kBytes;
  /// 96 KiB is what every GPU since sm_80 gives a block.
  static constexpr int kCount = std::min(96 * 1024 / kStageBytes, 4);
  static constexpr int kBytes = kCount * kStageBytes;
  static constexpr int kResultPitch = kBlockFeatures + 4;
  static_assert(kCount >= 2 && kTokens * kResultPitch * sizeof(float) <= kBytes);

  __device__ static Tokens tokens(int step) {
    return {dynamic_shared() + static_cast<unsigned>(step) % kCount * kStageBytes};
  }
  __device__ static Weights weights(int step) {
    return Weights(tokens(step).base + Tokens::kBytes);
  }
  __device__ static float* result(int token, int feature) {
    return shared_pointer<float>(dynamic_shared()) + token * kResultPitch + feature;
  }
};

/// A lane's sums: [8 tokens][16 features][4], as the instruction lays them out.
template <int kTokens>
struct Sums {
  static constexpr int kSize = kTokens;
  float values[kSize];

  template <typename Weights, typename Tokens>
  __device__ void add_step(const Weights& weights, const Tokens& tokens) {
    unrolled<Weights::kDepth / kSlab>([&](int slab) {
      const Slab left = weights.load(slab);
      unrolled<kTokens / 8>([&](int n) {
        const Fragment right = Weights::load_tokens(tokens, 8 * n, slab);
        unrolled<2, 2>([&](int k, int m) {
          multiply_add(values + 8 * n + 4 * m, left.squares[m][k], right[2 * k], right[2 * k + 1]);
        });
      });
    });
  }

  template <typename Weights>
  __device__ static int token(int i) {
    return i / 8 * 8 + Weights::token(lane_index() % 4 * 2 + i % 2);
  }

  template <typename Weights>
  __device__ static int feature(int i) {
    return warp_index() * kWarpFeatures + Weights::feature(i % 8 / 2, lane_index() / 4);
  }
};

/// Passes the sums through shared memory, so that neighbouring threads write neighbouring features.
template <typename Weights, int kTokens>
__device__ void write_results(const Problem& p, const TokenTile& tile, int first_feature,
                              const Sums<kTokens>& sums) {
  using Shared = Stages<Weights, kTokens>;
  await_copies();
  unrolled<Sums<kTokens>::kSize>([&](int i) {
    *Shared::result(sums.template token<Weights>(i), sums.template feature<Weights>(i)) =
        sums.values[i];
  });
  __syncthreads();

  constexpr int kPacksInRow = kBlockFeatures / kPack;
  const int feature = threadIdx.x % kPacksInRow * kPack;
  const int count = p.features - first_feature - feature;
  const int64_t pitch = int64_t{p.heads} * p.features;
  const int64_t col = int64_t{blockIdx.z} * p.features + first_feature + feature;
  for (int token = threadIdx.x / kPacksInRow; token < tile.count && count > 0;
       token += kMatmulThreads / kPacksInRow) {
    const Pack pack = load(Shared::result(token, feature), kPack);
    const int64_t index = (tile.first + token) * pitch + col;
    if (p.partials != nullptr) {
      store(p.partials + blockIdx.y * pitch * p.rows + index, count, pack);
    } else {
      p.output.put(index, count, pack);
    }
  }
}

/// How many blocks a multiprocessor's registers should hold.
constexpr int blocks_that_share(int tokens) {
  return tokens == 16 ? 4 : tokens == 64 ? 3 : 2;
}

/// The grid is [tiles, segments with their own blocks, heads].
template <typename Weights, int kTokens>
__global__ void __launch_bounds__(kMatmulThreads, blocks_that_share(kTokens))
    matmul_kernel(const __grid_constant__ Problem p) {
  using Shared = Stages<Weights, kTokens>;

  // Blocks go through bands of eight token tiles, so those that run together share L2's contents.
  constexpr int kBand = 8;
  const int band_blocks = kBand * pieces(p.features, kBlockFeatures);
  const int band_start = blockIdx.x / band_blocks * kBand;
  const int band_height = min(kBand, p.token_tiles - band_start);
  const int token_tile = band_start + blockIdx.x % band_blocks % band_height;
  const int first_feature = blockIdx.x % band_blocks / band_height * kBlockFeatures;

  const TokenTile tile =
      p.expert_offsets != nullptr
          ? find_expert_tile<kTokens>(p.expert_offsets, p.weight.count, token_tile)
          : TokenTile{0, token_tile * kTokens, min(kTokens, p.rows - token_tile * kTokens)};
  const int head = blockIdx.z;
  const MatrixRows rows{p.weight[tile.matrix], head * p.head_stride + p.head_offset, p.head_rows,
                        p.weight.cols};
  if (tile.count == 0 || (rows.matrix.block_scales != nullptr) != Weights::kPacked) {
    return;
  }
  const int64_t pitch = int64_t{p.heads} * p.depth;
  const Window x = window_of(p.x + tile.first * pitch + head * p.depth, pitch, tile.count, p.depth);
  const float scale =
      p.scale * rows.matrix.global_scale * (Weights::kPacked ? kNvfp4Correction : 1);

  const int segment_steps = p.segment / Weights::kDepth;
  const int all_steps = pieces(p.depth, Weights::kDepth);
  const int begin = blockIdx.y * segment_steps;
  const int end = p.partials != nullptr ? min(begin + segment_steps, all_steps) : all_steps;
  const auto fetch = [&](int step) {
    if (step < end) {
      const int depth = step * Weights::kDepth;
      Shared::weights(step).fill(rows, first_feature, depth);
      Shared::tokens(step).template fill<kMatmulThreads>(x.from(0, 2 * depth));
    }
    commit_copies();
  };
#pragma unroll 1
  for (int ahead = 0; ahead < Shared::kCount - 1; ++ahead) {
    fetch(begin + ahead);
  }

  const bool has_features = first_feature + warp_index() * kWarpFeatures < p.features;
  Sums<kTokens> sums{};
  Shelf<Sums<kTokens>::kSize> earlier;
  for (int segment = begin; segment < end; segment += segment_steps) {
    const int stop = min(segment + segment_steps, end);
    for (int step = segment; step < stop; ++step) {
      await_copies<Shared::kCount - 2>();
      fetch(step + Shared::kCount - 1);
      if (has_features) {
        sums.add_step(Shared::weights(step), Shared::tokens(step));
      }
    }
    unrolled<Sums<kTokens>::kSize>(
        [&](int i) { sums.values[i] = __fmul_rn(sums.values[i], scale); });
    if (segment > begin) {
      unrolled<Sums<kTokens>::kSize>(
          [&](int i) { sums.values[i] = __fadd_rn(earlier[i], sums.values[i]); });
    }
    if (stop < end) {
      unrolled<Sums<kTokens>::kSize>([&](int i) {
        earlier[i] = sums.values[i];
        sums.values[i] = 0;
      });
    }
  }
  write_results<Weights>(p, tile, first_feature, sums);
}

void add_segments(const Device& device, const Problem& p, int segments, Shape shape) {
  const float* partials = p.partials;
  const Output output = p.output;
  const int* offsets = p.expert_offsets;
  const int experts = p.weight.count;
  for_each_pack(device, shape, [=] __device__(Place at) {
    if (offsets != nullptr && (at.row < offsets[0] || at.row >= offsets[experts])) {
      return;
    }
    Pack sum = load(partials + at.index, at.count);
#pragma unroll 4
    for (int segment = 1; segment < segments; ++segment) {
      sum = sum + load(partials + segment * shape.rows * shape.cols + at.index, at.count);
    }
    output.put(at.index, at.count, sum);
  });
}

/// Short enough that one token keeps a large GPU busy, and otherwise as long as can be, since
/// every segment costs a large batch a little. It must not depend on the batch.
int segment_length(const Problem& p) {
  constexpr int kWantedBlocks = 384;
  constexpr int kUsualExperts = 8;
  constexpr int kShortest = 512;
  constexpr int kMultiple = 128;
  const int blocks =
      pieces(p.features, kBlockFeatures) * p.heads * std::min(p.weight.count, kUsualExperts);
  const int length = pieces(p.depth, pieces(kWantedBlocks, blocks));
  return std::max(pieces(length, kMultiple) * kMultiple, kShortest);
}

int tokens_in_tile(const Problem& p) {
  if (p.expert_offsets == nullptr) {
    return p.rows <= 32 ? 16 : p.rows <= 64 ? 64 : 128;
  }
  // Experts' shares vary, and each leaves its last tile half empty.
  const int mean_rows = p.rows / p.weight.count;
  return mean_rows <= 16 ? 16 : mean_rows <= 256 ? 64 : 128;
}

template <typename Weights, int kTokens>
void launch_tiles(const Device& device, const Problem& p, Grid grid) {
  grid.shared_bytes = Stages<Weights, kTokens>::kBytes;
  launch(device, matmul_kernel<Weights, kTokens>, grid, p);
}

template <typename Weights>
void launch_encoding(const Device& device, const Problem& p, const Grid& grid) {
  switch (tokens_in_tile(p)) {
    case 16:
      return launch_tiles<Weights, 16>(device, p, grid);
    case 64:
      return launch_tiles<Weights, 64>(device, p, grid);
    default:
      return launch_tiles<Weights, 128>(device, p, grid);
  }
}

Problem describe(const Tensor& x, const MatrixStack& weight, const Product& product,
                 const Tensor& y) {
  const HeadSplit heads =
      product.heads.count > 0 ? product.heads : HeadSplit{.count = 1, .size = weight.rows};
  const auto head_rows = static_cast<int>(heads.size);
  Problem p{.x = activations(x),
            .weight = weight,
            .expert_offsets = product.expert_offsets.data<int>(),
            .output = {Floats(y), product.accumulate},
            .scale = product.scale,
            .rows = static_cast<int>(x.rows()),
            .heads = static_cast<int>(heads.count),
            .head_offset = static_cast<int>(heads.offset),
            .head_stride = static_cast<int>(heads.stride),
            .head_rows = head_rows,
            .features = product.transposed ? weight.cols : head_rows,
            .depth = product.transposed ? head_rows : weight.cols};
  p.segment = segment_length(p);
  // The host does not know the experts' shares, so it allows for the worst.
  const int tokens = tokens_in_tile(p);
  const int shares = product.expert_offsets ? std::min(weight.count, p.rows) : 1;
  p.token_tiles = (p.rows - shares) / tokens + shares;
  return p;
}

}  // namespace

void portable_matmul(const Device& device, const Tensor& x, const DeviceWeight& weight,
                     const Product& product, const Tensor& y) {
  if (y.size() == 0) {
    return;
  }
  Problem p = describe(x, weight.stack(), product, y);
  Grid grid{.x = int64_t{p.token_tiles} * pieces(p.features, kBlockFeatures),
            .z = p.heads,
            .threads = kMatmulThreads};

  const int segments = pieces(p.depth, p.segment);
  Tensor partials;
  if (segments > 1 && grid.x * grid.z < 2 * device.multiprocessors()) {
    partials = device.scratch<float>(segments * y.size());
    p.partials = partials.data<float>();
    grid.y = segments;
  }

  // In a mixed stack, each kernel skips the other's matrices.
  if (weight.has_nvfp4()) {
    product.transposed ? launch_encoding<TransposedNvfp4Tile>(device, p, grid)
                       : launch_encoding<Nvfp4Tile>(device, p, grid);
  }
  if (weight.has_bf16()) {
    product.transposed ? launch_encoding<Bf16Tile<true>>(device, p, grid)
                       : launch_encoding<Bf16Tile<false>>(device, p, grid);
  }
  if (partials) {
    add_segments(device, p, segments, y.shape());
  }
}

}  // namespace nybble::cuda
