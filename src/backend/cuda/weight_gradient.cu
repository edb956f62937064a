// A product's gradient by its weight: the sum over tokens of an outer product.
//
// A block of four warps owns 64 x 64 elements of one expert's or head's matrix, and takes its
// tokens in order, 64 at a time. A small lone matrix, such as an adapter's, would leave most of the
// GPU idle, so its tokens are cut into parts whose sums are added in order afterwards.

#include <algorithm>

#include "backend/cuda/kernels.h"
#include "backend/cuda/tile.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSide = 64;
constexpr int kStepTokens = 64;
constexpr int kStages = 3;
using Tile = FixedTile<kStepTokens, 2 * kSide>;

/// The grid is [tiles of a matrix, experts or parts, heads].
struct Problem {
  const bf16* outer;          ///< [tokens, heads * rows]: a value for each row of the matrix
  const bf16* inner;          ///< [tokens, heads * cols]
  const int* expert_offsets;  ///< or null
  float* sums;
  int64_t matrix_size;
  float scale;
  int tokens;
  int part_tokens;
  int heads;
  int head_offset;
  int head_stride;
  int rows;  ///< of one head
  int cols;
};

__global__ void __launch_bounds__(kThreads) weight_gradient_kernel(const Problem p) {
  const int group = blockIdx.y;
  const int head = blockIdx.z;
  const bool grouped = p.expert_offsets != nullptr;
  const int first = grouped ? p.expert_offsets[group] : group * p.part_tokens;
  const int end = grouped ? p.expert_offsets[group + 1] : min(first + p.part_tokens, p.tokens);
  if (end <= first) {
    return;
  }
  const int first_row = blockIdx.x / pieces(p.cols, kSide) * kSide;
  const int first_col = blockIdx.x % pieces(p.cols, kSide) * kSide;
  const Window outer = window_of(p.outer + head * p.rows, int64_t{p.heads} * p.rows, end, p.rows);
  const Window inner = window_of(p.inner + head * p.cols, int64_t{p.heads} * p.cols, end, p.cols);

  const int steps = pieces(end - first, kStepTokens);
  const auto stage = [](int step, int side) {
    return Tile{dynamic_shared() + (step % kStages * 2 + side) * Tile::kBytes};
  };
  const auto fetch = [&](int step) {
    if (step < steps) {
      const int token = first + step * kStepTokens;
      stage(step, 0).fill<kThreads>(outer.from(token, 2 * first_row));
      stage(step, 1).fill<kThreads>(inner.from(token, 2 * first_col));
    }
    commit_copies();
  };
  unrolled<kStages - 1>(fetch);

  const int warp_row = warp_index() / 2 * 32;
  const int warp_col = warp_index() % 2 * 32;
  Square sums[2][2] = {};
  for (int step = 0; step < steps; ++step) {
    await_copies<kStages - 2>();
    fetch(step + kStages - 1);
    unrolled<kStepTokens / 16>([&](int k) {
      Fragment left[2];
      Fragment right[2];
      unrolled<2>([&](int i) {
        left[i] = left_by_columns(stage(step, 0), 16 * k, warp_row + 16 * i);
        right[i] = right_by_columns(stage(step, 1), 16 * k, warp_col + 16 * i);
      });
      unrolled<2, 2>([&](int m, int n) { sums[m][n].add_product(left[m], right[n]); });
    });
  }

  // All the old values are read before any is written, so that the reads overlap.
  float* matrix =
      p.sums + group * p.matrix_size + int64_t{head * p.head_stride + p.head_offset} * p.cols;
  const auto for_own_elements = [&](const auto& body) {
    unrolled<4, Square::kSize>([&](int square, int i) {
      const int row = first_row + warp_row + square / 2 * 16 + Square::row(i);
      const int col = first_col + warp_col + square % 2 * 16 + Square::col(i);
      if (row < p.rows && col < p.cols) {
        body(sums[square / 2][square % 2][i], matrix[int64_t{row} * p.cols + col]);
      }
    });
  };
  for_own_elements([&](float& sum, float& element) { sum = fmaf(p.scale, sum, element); });
  for_own_elements([&](float& sum, float& element) { element = sum; });
}

}  // namespace

void matmul_weight_gradient(const Device& device, const Tensor& x, const Tensor& dy,
                            const Product& product, const Tensor& dw) {
  if (x.rows() == 0 || dw.size() == 0) {
    return;
  }
  const int64_t matrices = product.expert_offsets ? product.expert_offsets.size() - 1 : 1;
  const HeadSplit heads =
      product.heads.count > 0 ? product.heads : HeadSplit{.count = 1, .size = dw.rows() / matrices};
  Problem p{.outer = activations(product.transposed ? x : dy),
            .inner = activations(product.transposed ? dy : x),
            .expert_offsets = product.expert_offsets.data<int>(),
            .sums = dw.data<float>(),
            .matrix_size = dw.size() / matrices,
            .scale = product.scale,
            .tokens = static_cast<int>(x.rows()),
            .part_tokens = static_cast<int>(x.rows()),
            .heads = static_cast<int>(heads.count),
            .head_offset = static_cast<int>(heads.offset),
            .head_stride = static_cast<int>(heads.stride),
            .rows = static_cast<int>(heads.size),
            .cols = static_cast<int>(dw.cols())};
  Grid grid{.x = int64_t{pieces(p.rows, kSide)} * pieces(p.cols, kSide),
            .y = matrices,
            .z = p.heads,
            .threads = kThreads,
            .shared_bytes = kStages * 2 * Tile::kBytes};

  constexpr int64_t kWantedBlocks = 512;
  constexpr int64_t kFewestTokens = 512;
  const int64_t parts = std::min(kWantedBlocks / (grid.x * grid.z), p.tokens / kFewestTokens);
  if (product.expert_offsets || parts < 2) {
    launch(device, weight_gradient_kernel, grid, p);
    return;
  }
  const Tensor partials = device.arena().temporary(DType::f32, {parts, dw.size()});
  device.zero(partials);
  p.sums = partials.data<float>();
  p.part_tokens = static_cast<int>(ceil_div(p.tokens, parts));
  grid.y = parts;
  launch(device, weight_gradient_kernel, grid, p);
  add_rows(device, partials, dw);
}

}  // namespace nybble::cuda
