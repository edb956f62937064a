#pragma once

// What attention's forward and backward kernels share.
//
// A "row" is one query head of one token. A block of eight warps takes 16 or 64 rows that read the
// same key head and the same list of keys: rows of one token when keys are selected, and otherwise
// of consecutive tokens of one sequence. It goes down that list 32 keys at a time, and looks up
// where they are stored a chunk of 512 at a time.

#include "backend/cuda/key_layout.cuh"
#include "backend/cuda/tile.cuh"

namespace nybble::cuda {

constexpr int kAttentionThreads = 256;
constexpr int kAttentionWarps = kAttentionThreads / kWarp;
constexpr int kStepKeys = 32;
constexpr int kChunkKeys = 512;

/// Warps share a result's columns 16 at a time, and their registers bound its width.
constexpr int kNarrowDim = 16 * kAttentionWarps;
constexpr int kWidestValue = 4 * kNarrowDim;
constexpr int kWidestKey = 5 * kNarrowDim;

struct AttentionProblem {
  const bf16* queries;
  const bf16* keys;
  const bf16* values;    ///< null in latent attention
  const int* selection;  ///< or null
  DeviceLayout layout;
  int top_k;
  int heads;
  int key_heads;
  int key_dim;
  int value_dim;
  float scale;
  int lists;      ///< of keys: one a token with a selection, and otherwise one a sequence
  int list_rows;  ///< the most rows that share a list and a key head

  explicit AttentionProblem(const Attention& a)
      : queries(activations(a.queries)),
        keys(activations(a.keys)),
        values(activations(a.values)),
        selection(a.selection.data<int>()),
        layout(a.layout),
        top_k(static_cast<int>(a.selection.cols())),
        heads(static_cast<int>(a.heads)),
        key_heads(static_cast<int>(a.key_heads)),
        key_dim(static_cast<int>(a.key_dim)),
        value_dim(static_cast<int>(a.value_dim)),
        scale(a.scale),
        lists(static_cast<int>(a.selection ? a.queries.rows() : a.layout.offsets.size() - 1)),
        list_rows(static_cast<int>(a.selection ? 1 : a.layout.max_queries) * group()) {
    require(key_dim % 16 == 0 && value_dim % 16 == 0 && key_dim <= kWidestKey &&
                value_dim <= kWidestValue,
            "attention on cuda needs multiples of 16 up to ", kWidestKey, " for keys and ",
            kWidestValue, " for values, but a head has ", key_dim, " and ", value_dim);
  }

  constexpr int group() const { return heads / key_heads; }
  constexpr bool latent() const { return values == nullptr; }

  /// The shared memory of one step's keys and values.
  constexpr int stage_bytes() const {
    return PaddedTile::bytes(kStepKeys, key_dim) +
           (latent() ? 0 : PaddedTile::bytes(kStepKeys, value_dim));
  }

  /// Blocks of `rows` rows: [tiles of every list, key heads].
  Grid grid(int rows) const {
    return {.x = int64_t{lists} * pieces(list_rows, rows),
            .y = key_heads,
            .threads = kAttentionThreads};
  }

  /// How far down its list a token reads.
  __device__ int visible_keys(int token) const {
    const int all = layout.positions[token] + 1;
    return selection != nullptr ? min(all, top_k) : all;
  }
};

/// The rows of this block, of which there may be none.
class QueryTile {
 public:
  __device__ QueryTile(const AttentionProblem& p, int most_rows) : p_(p) {
    // Later rows see more keys, so they start first.
    const int tiles = pieces(p.list_rows, most_rows);
    const int block = gridDim.x - 1 - blockIdx.x;
    const int list = block / tiles;
    const bool selected = p.selection != nullptr;
    sequence_ = selected ? p.layout.sequences[list] : list;
    first_token_ = selected ? list : p.layout.offsets[list];
    const int tokens = selected ? 1 : p.layout.offsets[list + 1] - first_token_;
    first_row_ = block % tiles * most_rows;
    rows_ = min(most_rows, tokens * p.group() - first_row_);
  }

  __device__ bool empty() const { return rows_ <= 0; }
  __device__ int sequence() const { return sequence_; }
  __device__ int longest_list() const { return visible_keys(rows_ - 1); }
  __device__ int visible_keys(int row) const {
    return row < rows_ ? p_.visible_keys(token(row)) : 0;
  }

  /// A row's place among all tokens' heads, or -1 past the tile's end.
  __device__ int64_t index(int row) const {
    const int head = blockIdx.y * p_.group() + (first_row_ + row) % p_.group();
    return row < rows_ ? int64_t{token(row)} * p_.heads + head : -1;
  }

  /// Starts loading this block's rows of `matrix`, [tokens * heads, the tile's width].
  __device__ void fetch(const PaddedTile& tile, int most_rows, const bf16* matrix) const {
    tile.gather(most_rows, matrix, [&](int row) { return index(row); });
  }

  /// Finds the storage row of each key in the chunk from `begin`, or -1. The block must call it.
  __device__ void find_keys(int begin, int* key_rows) const {
    const int end = longest_list();
    __syncthreads();
    for (int i = threadIdx.x; i < kChunkKeys; i += kAttentionThreads) {
      int position = begin + i < end ? begin + i : -1;
      if (position >= 0 && p_.selection != nullptr) {
        position = p_.selection[int64_t{first_token_} * p_.top_k + position];
      }
      key_rows[i] = position >= 0 ? p_.layout.key_row(sequence_, position) : -1;
    }
    __syncthreads();
  }

 private:
  __device__ int token(int row) const { return first_token_ + (first_row_ + row) / p_.group(); }

  const AttentionProblem& p_;
  int sequence_;
  int first_token_;
  int first_row_;
  int rows_;
};

/// One step's keys and values in shared memory. Latent values are the keys' first columns.
struct KeyStage {
  PaddedTile keys;
  PaddedTile values;

  __device__ KeyStage(const AttentionProblem& p, uint32_t base)
      : keys{base, p.key_dim},
        values(p.latent() ? keys : PaddedTile{keys.at(kStepKeys, 0), p.value_dim}) {}

  __device__ void fetch(const AttentionProblem& p, const int* key_rows) const {
    const auto source = [&](int key) {
      return key_rows[key] < 0 ? -1 : int64_t{key_rows[key]} * p.key_heads + blockIdx.y;
    };
    keys.gather(kStepKeys, p.keys, source);
    if (!p.latent()) {
      values.gather(kStepKeys, p.values, source);
    }
    commit_copies();
  }
};

/// The dot products of 16 rows of each tile, over their first `dim` columns.
__device__ inline Square dot_products(const PaddedTile& left, const PaddedTile& right, int dim) {
  // Two chains of sums hide the instruction's latency.
  Square even{};
  Square odd{};
  int col = 0;
#pragma unroll 2
  for (; col + 32 <= dim; col += 32) {
    even.add_product(left_by_rows(left, 0, col), right_by_rows(right, 0, col));
    odd.add_product(left_by_rows(left, 0, col + 16), right_by_rows(right, 0, col + 16));
  }
  if (col < dim) {
    even.add_product(left_by_rows(left, 0, col), right_by_rows(right, 0, col));
  }
  unrolled<Square::kSize>([&](int i) { even[i] = __fadd_rn(even[i], odd[i]); });
  return even;
}

/// A warp's share of a [rows, dim] matrix of sums over keys: every eighth strip of 16 columns.
template <int kRows, int kStrips>
struct RowSums {
  static constexpr int kSquares = kRows / 16;
  static constexpr int kSize = kSquares * kStrips * Square::kSize;
  Square squares[kSquares][kStrips];

  __device__ static int first_col(int strip) {
    return 16 * (strip * kAttentionWarps + warp_index());
  }

  /// Adds `weights` [rows, a step's keys] times `vectors` [a step's keys, dim].
  __device__ void add_product(const PaddedTile& weights, const PaddedTile& vectors, int dim) {
    unrolled<kStepKeys / 16>([&](int k) {
      Fragment left[kSquares];
      unrolled<kSquares>([&](int m) { left[m] = left_by_rows(weights, 16 * m, 16 * k); });
      unrolled<kStrips>([&](int strip) {
        if (first_col(strip) < dim) {
          const Fragment right = right_by_columns(vectors, 16 * k, first_col(strip));
          unrolled<kSquares>([&](int m) { squares[m][strip].add_product(left[m], right); });
        }
      });
    });
  }

  /// Calls body(a number below kSize, row, sum) for each of this lane's sums.
  template <typename Body>
  __device__ void for_each(const Body& body) {
    unrolled<kSquares * kStrips, Square::kSize>([&](int square, int i) {
      const int m = square / kStrips;
      body(square * Square::kSize + i, 16 * m + Square::row(i), squares[m][square % kStrips][i]);
    });
  }

  /// Writes the tile's rows of `matrix`, [tokens * heads, dim], in f32 or bf16.
  template <typename T>
  __device__ void write(const QueryTile& tile, T* matrix, int dim) const {
    unrolled<kSquares, 2>([&](int m, int half) {
      const int64_t index = tile.index(16 * m + Square::row(2 * half));
      unrolled<kStrips, 2>([&](int strip, int side) {
        const int i = 4 * side + 2 * half;
        if (index >= 0 && first_col(strip) < dim) {
          const float2 pair{squares[m][strip][i], squares[m][strip][i + 1]};
          store_pair(matrix + index * dim + first_col(strip) + Square::col(i), pair);
        }
      });
    });
  }
};

}  // namespace nybble::cuda
