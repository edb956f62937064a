// The sparse-attention indexer: scores for a bounded number of tokens at a time, then an exact
// top-k of each token's scores. Tokens that see no more than top_k keys are not scored.

#include <algorithm>

#include "backend/cuda/hopper/indexer.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/key_layout.cuh"
#include "backend/cuda/threshold.cuh"
#include "backend/cuda/tile.cuh"

namespace nybble::cuda {
namespace {

constexpr int kScoreThreads = 128;
constexpr int kBlockKeys = kScoreThreads;
constexpr int kHeadsAtOnce = 32;
constexpr int kLongestRun = 32;
constexpr int64_t kMostScores = int64_t{32} << 20;

struct Problem {
  const bf16* queries;
  const float* weights;
  const bf16* keys;
  DeviceLayout layout;
  int* selection;
  float* scores;  ///< [the tokens in hand, score_cols]
  int64_t score_cols;
  int top_k;
  int heads;
  int dim;
  int run;  ///< tokens to a scoring block
  Range in_hand;

  __device__ float* scores_of(int token) const {
    return scores + (token - in_hand.begin) * score_cols;
  }
};

/// Adds 32 heads' terms to the scores of this lane's four keys, which are eight apart.
__device__ void add_heads(const PaddedTile& keys, const PaddedTile& queries, const float* weights,
                          int heads, float (&scores)[4]) {
  Square head_weights[2];
  unrolled<2, Square::kSize>([&](int n, int i) {
    const int head = 16 * n + Square::col(i);
    head_weights[n][i] = head < heads ? weights[head] : 0;
  });
  Square dots[2][2] = {};
#pragma unroll 2
  for (int col = 0; col < keys.cols; col += 16) {
    Fragment left[2];
    Fragment right[2];
    unrolled<2>([&](int i) {
      left[i] = left_by_rows(keys, warp_index() * kWarp + 16 * i, col);
      right[i] = right_by_rows(queries, 16 * i, col);
    });
    unrolled<2, 2>([&](int m, int n) { dots[m][n].add_product(left[m], right[n]); });
  }
  unrolled<4, Square::kSize>([&](int square, int i) {
    const int m = square / 2;
    const int n = square % 2;
    float& score = scores[2 * m + i / 2 % 2];
    score = __fmaf_rn(head_weights[n][i], fmaxf(dots[m][n][i], 0), score);
  });
}

/// The grid is [128 positions, runs of tokens]. A block keeps those keys in shared memory for as
/// long as its tokens are of one sequence, and each warp scores 32 of them.
__global__ void __launch_bounds__(kScoreThreads) score_kernel(const Problem p) {
  const int first_key = blockIdx.x * kBlockKeys;
  const int first_token = p.in_hand.begin + blockIdx.y * p.run;
  const PaddedTile keys{dynamic_shared(), p.dim};
  const PaddedTile queries = keys.from_row(kBlockKeys);

  int held_sequence = -1;
  for (int token = first_token; token < min(first_token + p.run, p.in_hand.end); ++token) {
    const int visible = p.layout.positions[token] + 1;
    if (visible <= max(p.top_k, first_key)) {
      continue;
    }
    if (const int sequence = p.layout.sequences[token]; sequence != held_sequence) {
      const int last = p.layout.positions[p.layout.offsets[sequence + 1] - 1];
      __syncthreads();
      keys.gather(kBlockKeys, p.keys, [&](int key) {
        return first_key + key <= last ? p.layout.key_row(sequence, first_key + key) : -1;
      });
      held_sequence = sequence;
    }

    float scores[4] = {};
    for (int head = 0; head < p.heads; head += kHeadsAtOnce) {
      const int64_t first_row = int64_t{token} * p.heads + head;
      __syncthreads();
      queries.gather(kHeadsAtOnce, p.queries,
                     [&](int row) { return head + row < p.heads ? first_row + row : -1; });
      commit_copies();
      await_copies();
      add_heads(keys, queries, p.weights + first_row, p.heads - head, scores);
    }
    unrolled<4>([&](int i) {
      const float score = warp_reduce<4>(scores[i], Plus{});
      const int key = first_key + warp_index() * kWarp + 8 * i + lane_index() / 4;
      if (lane_index() % 4 == i && key < visible) {
        p.scores_of(token)[key] = score;
      }
    });
  }
}

/// A block a token. It finds the top_k-th best score; then each warp lists the winners in its
/// share of the positions, after those of the warps before it.
__global__ void __launch_bounds__(kThresholdThreads) top_k_kernel(const Problem p) {
  const int token = p.in_hand.begin + blockIdx.x;
  const int visible = p.layout.positions[token] + 1;
  int* selection = p.selection + int64_t{token} * p.top_k;
  if (visible <= p.top_k) {
    for (int i = threadIdx.x; i < p.top_k; i += kThresholdThreads) {
      selection[i] = i < visible ? i : -1;
    }
    return;
  }

  const float* scores = p.scores_of(token);
  const Threshold cut = find_threshold(scores, visible, p.top_k, [](float) { return Amount{1}; });
  const auto wanted_ties = static_cast<int>(cut.shortfall);
  const Range share = share_of_warp({0, visible}, warp_index());
  int above = 0;
  int ties = 0;
  for_own_values(scores, share, lane_index(), kWarp, [&](int, float score) {
    above += rank_of(score) > cut.rank ? 1 : 0;
    ties += rank_of(score) == cut.rank ? 1 : 0;
  });
  above = sum_of_earlier_warps(above);
  ties = sum_of_earlier_warps(ties);

  for (int first = share.begin; first < share.end; first += kWarp) {
    const int position = first + lane_index();
    const uint32_t rank = position < share.end ? rank_of(scores[position]) : 0;
    const unsigned above_votes = __ballot_sync(kAllLanes, rank > cut.rank);
    const unsigned tie_votes = __ballot_sync(kAllLanes, rank == cut.rank);
    const int earlier_ties = ties + earlier_votes(tie_votes);
    if (rank > cut.rank || (rank == cut.rank && earlier_ties < wanted_ties)) {
      selection[above + earlier_votes(above_votes) + min(earlier_ties, wanted_ties)] = position;
    }
    above += __popc(above_votes);
    ties += __popc(tie_votes);
  }
}

}  // namespace

void select_keys(const Device& device, const Indexing& indexing, const Tensor& selection) {
  if (selection.size() == 0) {
    return;
  }
  if (hopper::has_indexer(device, indexing)) {
    hopper::select_keys(device, indexing, selection);
    return;
  }
  const KeyLayout& layout = indexing.layout;
  Problem p{.queries = activations(indexing.queries),
            .weights = indexing.weights.data<float>(),
            .keys = activations(indexing.keys),
            .layout = DeviceLayout(layout),
            .selection = selection.data<int>(),
            .score_cols = layout.max_keys > selection.cols() ? layout.max_keys : 0,
            .top_k = static_cast<int>(selection.cols()),
            .heads = static_cast<int>(indexing.weights.cols()),
            .dim = static_cast<int>(indexing.keys.cols()),
            .run = static_cast<int>(std::clamp<int64_t>(layout.max_queries, 1, kLongestRun))};
  const int shared_bytes = PaddedTile::bytes(kBlockKeys + kHeadsAtOnce, p.dim);
  require(p.dim % 16 == 0 && shared_bytes <= device.shared_bytes(), "indexer heads of ", p.dim,
          " are not a multiple of 16, or do not fit this GPU's shared memory");

  constexpr int64_t kMostGridRows = 65535;
  const auto tokens = static_cast<int>(selection.rows());
  const auto at_once = static_cast<int>(std::clamp<int64_t>(
      kMostScores / layout.max_keys, 1, std::min(selection.rows(), kMostGridRows)));
  const Tensor scores = device.scratch<float>(at_once * p.score_cols);
  p.scores = scores.data<float>();
  for (int first = 0; first < tokens; first += at_once) {
    const int count = std::min(at_once, tokens - first);
    p.in_hand = {first, first + count};
    const Grid scoring{.x = ceil_div(p.score_cols, kBlockKeys),
                       .y = pieces(count, p.run),
                       .threads = kScoreThreads,
                       .shared_bytes = shared_bytes};
    launch(device, score_kernel, scoring, p);
    launch(device, top_k_kernel, {.x = count, .threads = kThresholdThreads}, p);
  }
}

}  // namespace nybble::cuda
