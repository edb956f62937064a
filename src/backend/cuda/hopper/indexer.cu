// The indexer's scores, for a bounded number of tokens at a time.
//
// A block is one group of warps. It keeps the queries of one token, or of as many as fill 256
// columns, in shared memory, and streams its share of the tiles of 64 keys past them. Blocks share
// a multiprocessor, so that one multiplies while another sums over heads. A score is made by the
// same operations in either size of block.

#include "backend/cuda/hopper/attention_tiles.cuh"
#include "backend/cuda/hopper/indexer.h"
#include "backend/cuda/threshold.cuh"

namespace nybble::cuda::hopper {
namespace {

constexpr int kDim = 128;
constexpr int kPanels = kDim / kTile;
constexpr int kWidestProduct = 256;
constexpr int64_t kMostScores = int64_t{32} << 20;

struct Problem {
  const bf16* queries;
  const float* weights;
  const bf16* keys;
  DeviceLayout layout;
  Ranks ranks;
  int top_k;
};

/// An addition has twice the rate of a maximum, and doubling all scores changes no choice.
__device__ float twice_relu(float value) {
  return __fadd_rn(value, fabsf(value));
}

/// Of two lanes that differ in `bit`, the lower gets the sum of their firsts, and the higher that
/// of their seconds.
__device__ float add_across(float first, float second, int bit) {
  const bool higher = (lane_index() & bit) != 0;
  return __fadd_rn(higher ? second : first,
                   __shfl_xor_sync(kAllLanes, higher ? first : second, bit));
}

template <int kHeads, int kTokens>
class Scoring {
 public:
  static constexpr int kColumns = kHeads * kTokens;

  /// [runs of tokens, blocks that take a run's tiles in turn]
  static Grid grid(const Device& device, const Ranks& ranks) {
    // Wide blocks come in a few waves, because their lengths differ; narrow ones all at once.
    const int wanted = (kTokens > 1 ? 8 : 3) * device.multiprocessors();
    const int least_tiles = kTokens > 1 ? 8 : 1;
    const int runs = pieces(ranks.tokens, kTokens);
    return {.x = runs,
            .y = std::clamp(wanted / runs, 1, pieces(ranks.pitch / kTile, least_tiles)),
            .threads = kGroupThreads,
            .shared_bytes = kPanelAlignment + kQueryBytes + kStages * kStageBytes,
            .starts_early = true};
  }

  /// Later tokens see more keys, so they start first.
  __device__ explicit Scoring(const Problem& p)
      : p_(p),
        first_token_(p.ranks.first_token + (gridDim.x - 1 - blockIdx.x) * kTokens),
        tokens_(min(kTokens, p.ranks.first_token + p.ranks.tokens - first_token_)) {}

  __device__ void run() {
    load_queries();
    for (int begin = 0; begin < tokens_;) {
      const int sequence = p_.layout.sequences[first_token_ + begin];
      const int origin = p_.layout.positions[first_token_ + begin] - begin;
      const int end =
          kTokens == 1 ? 1 : min(tokens_, p_.layout.offsets[sequence + 1] - first_token_);
      if (origin + end > p_.top_k) {
        score({uniform(begin), uniform(end), Pages(p_.layout, sequence), uniform(origin)});
      }
      begin = end;
    }
    finish_copies();
  }

 private:
  using QueryPanel = FixedTile<kColumns, 2 * kTile>;
  static constexpr int kQueryBytes = kPanels * QueryPanel::kBytes;
  static constexpr int kStageBytes = kPanels * Panel::kBytes;
  static constexpr int kStages = kTokens > 1 ? 3 : 4;
  static constexpr int kOwnHeads = kHeads / 4;
  /// A wide block sums the heads of its first tokens while the others are being multiplied.
  static constexpr int kParts = kTokens > 1 ? 2 : 1;
  static constexpr int kPartColumns = kColumns / kParts;

  /// The block's tokens [begin, end) that are of one sequence. Token t is at position origin + t.
  struct Stretch {
    int begin;
    int end;
    Pages pages;
    int origin;

    __device__ int keys() const { return origin + end; }
  };

  __device__ uint32_t stage(int turn) const {
    return base_ + kQueryBytes + turn % kStages * kStageBytes;
  }

  __device__ static int first_key(int turn) { return (blockIdx.y + turn * gridDim.y) * kTile; }

  __device__ void load_queries() {
    const int col = threadIdx.x % 16 * 8;
    const QueryPanel panel{base_ + col / kTile * QueryPanel::kBytes};
    const bf16* from = p_.queries + int64_t{first_token_} * kHeads * kDim + col;
#pragma unroll 4
    for (int row = threadIdx.x / 16; row < kColumns; row += kGroupThreads / 16) {
      const bool present = row < tokens_ * kHeads;
      copy_async<16>(panel.at(row, 2 * (col % kTile)), from + (present ? row * kDim : 0), present);
    }
    const float* weights = p_.weights + int64_t{first_token_} * kHeads + Square::col(0);
    unrolled<kTokens, kOwnHeads>([&](int token, int i) {
      weights_[token][i] = weights[min(token, tokens_ - 1) * kHeads + i / 2 * 8 + i % 2];
    });
  }

  __device__ static int find_key(const Stretch& stretch, int turn) {
    const int position = first_key(turn) + row_to_find();
    return position < stretch.keys() ? stretch.pages.row(position) : -1;
  }

  __device__ void load_keys(const Stretch& stretch, int turn, int found) const {
    if (first_key(turn) < stretch.keys()) {
      OwnRows<kDim>(p_.keys, found).copy(stage(turn));
    }
    commit_copies();
  }

  __device__ void multiply(int turn, int part, float* dots) const {
    const SharedOperand keys = SharedOperand::at(stage(turn));
    const SharedOperand queries = SharedOperand::at(QueryPanel{base_}.at(part * kPartColumns, 0));
    unrolled<kPanels, kPanelSteps>([&](int panel, int step) {
      Wgmma<kPartColumns>::add(dots, keys + (panel * Panel::kBytes + 32 * step),
                               queries + (panel * QueryPanel::kBytes + 32 * step), panel + step);
    });
    commit_products();
  }

  __device__ void score(const Stretch& stretch) {
    __syncthreads();
    unrolled<kStages - 1>([&](int turn) { load_keys(stretch, turn, find_key(stretch, turn)); });
    float dots[kParts][kPartColumns / 2] = {};
    for (int turn = 0; first_key(turn) < stretch.keys(); ++turn) {
      await_copies<kStages - 2>();
      begin_products();
      unrolled<kParts>([&](int part) { multiply(turn, part, dots[part]); });
      const int next = find_key(stretch, turn + kStages - 1);

      float scores[kTokens];
      if constexpr (kParts == 2) {
        await_products<1>();
        sum_heads(0, dots[0], scores);
        pin<kTokens / 2>(scores);
      }
      load_keys(stretch, turn + kStages - 1, next);
      await_products();
      sum_heads(kParts - 1, dots[kParts - 1], scores);
      write_ranks(stretch, first_key(turn), scores);
    }
  }

  /// A thread has a quarter of the heads for two keys. Even lanes go on with the first key, and odd
  /// lanes with the second.
  __device__ void sum_heads(int part, float* dots, float* scores) const {
    pin<kPartColumns / 2>(dots);
    unrolled<kTokens / kParts>([&](int in_part) {
      const int token = part * kTokens / kParts + in_part;
      float sums[2] = {};
      unrolled<kOwnHeads, 2>([&](int i, int row) {
        const float dot = dots[in_part * kHeads / 2 + i / 2 * 4 + 2 * row + i % 2];
        sums[row] = __fmaf_rn(weights_[token][i], twice_relu(dot), sums[row]);
      });
      scores[token] = add_across(sums[0], sums[1], 1);
    });
  }

  /// The first two lanes of four finish the even tokens, and the others the odd.
  __device__ void write_ranks(const Stretch& stretch, int first, const float* scores) const {
    const int key = first + 16 * warp_index() + Square::row(lane_index() % 2 * 2);
    const int own = lane_index() / 2 % 2;
    uint32_t* to =
        p_.ranks.rows + int64_t{first_token_ + own - p_.ranks.first_token} * p_.ranks.pitch + key;
    uint32_t ranks[pieces(kTokens, 2)];
    unrolled<pieces(kTokens, 2)>([&](int pair) {
      const float score = add_across(scores[2 * pair], scores[(2 * pair + 1) % kTokens], 2);
      ranks[pair] = rank_of(score) & (key <= stretch.origin + 2 * pair + own ? ~0U : 0);
    });
    unrolled<pieces(kTokens, 2)>([&](int pair) {
      if (const int token = 2 * pair + own; stretch.begin <= token && token < stretch.end) {
        to[2 * pair * p_.ranks.pitch] = ranks[pair];
      }
    });
  }

  const Problem& p_;
  int first_token_;
  int tokens_;
  uint32_t base_ = first_panel();
  float weights_[kTokens][kOwnHeads];
};

template <typename Block>
__global__ void __launch_bounds__(kGroupThreads) score_kernel(const __grid_constant__ Problem p) {
  await_inputs_briefly();
  Block(p).run();
}

template <int kHeads>
void launch_scoring(const Device& device, const Problem& p, int64_t max_queries) {
  using Narrow = Scoring<kHeads, 1>;
  using Wide = Scoring<kHeads, kWidestProduct / kHeads>;
  if (max_queries == 1) {
    launch(device, score_kernel<Narrow>, Narrow::grid(device, p.ranks), p);
  } else {
    launch(device, score_kernel<Wide>, Wide::grid(device, p.ranks), p);
  }
}

}  // namespace

bool has_indexer(const Device& device, const Indexing& indexing) {
  const int64_t heads = indexing.weights.cols();
  return device.hopper() && indexing.keys.cols() == kDim && (heads == 32 || heads == 64);
}

void select_keys(const Device& device, const Indexing& indexing, const Tensor& selection) {
  const KeyLayout& layout = indexing.layout;
  const auto tokens = static_cast<int>(selection.rows());
  const int pitch = pieces(static_cast<int>(layout.max_keys), kTile) * kTile;
  const auto at_once = static_cast<int>(std::clamp<int64_t>(kMostScores / pitch, 1, tokens));
  const Tensor ranks = device.scratch<uint32_t>(int64_t{at_once} * pitch);
  const auto score = indexing.weights.cols() == 32 ? launch_scoring<32> : launch_scoring<64>;
  for (int first = 0; first < tokens; first += at_once) {
    const Problem p{
        .queries = activations(indexing.queries),
        .weights = indexing.weights.data<float>(),
        .keys = activations(indexing.keys),
        .layout = DeviceLayout(layout),
        .ranks = {ranks.data<uint32_t>(), pitch, first, std::min(at_once, tokens - first)},
        .top_k = static_cast<int>(selection.cols())};
    score(device, p, layout.max_queries);
    list_best(device, p.ranks, layout, selection);
  }
}

}  // namespace nybble::cuda::hopper
