#pragma once

// One step's piece of a weight in shared memory, for each encoding and direction.
//
// Weights are the left operand of the tensor cores, and tokens the narrow right one. A "feature"
// is a column of the output, and "depth" runs along the sum: the weight's rows and columns in the
// forward direction, and its columns and rows when transposed. A warp owns 32 features and takes
// 32 of depth (a "slab") at a time. Where the packed bytes hand a lane its elements in another
// order than the instruction's own, the tokens' loads and the output's stores follow that order,
// so the bytes never need rearranging.

#include "backend/cuda/nvfp4.cuh"
#include "backend/cuda/tile.cuh"
#include "backend/cuda/weight.h"

namespace nybble::cuda {

constexpr int kMatmulThreads = 128;
constexpr int kWarpFeatures = 32;
constexpr int kBlockFeatures = kMatmulThreads / kWarp * kWarpFeatures;
constexpr int kSlab = 32;

/// The rows of a matrix that one product uses: all, or one head's.
struct MatrixRows {
  DeviceMatrix matrix;
  int first;
  int count;
  int cols;

  /// The part of an array with a byte for every `kPerByte` elements, from (row, col) on.
  template <int kPerByte>
  __device__ Window packed(const uint8_t* array, int row, int col) const {
    const int pitch = cols / kPerByte;
    return Window{array, pitch, first + count, pitch}.from(first + row, col / kPerByte);
  }
};

/// A warp's left operands for a slab: [16 features][16 of depth].
struct Slab {
  Fragment squares[2][2];
};

/// The instruction's own order of tokens, depth and features.
struct PlainOrder {
  /// A slab of eight tokens.
  template <typename Tile>
  __device__ static Fragment load_tokens(const Tile& tile, int token, int slab) {
    const int lane = lane_index();
    return load_matrices<false>(tile.at(token + lane % 8, slab * 2 * kSlab + lane / 8 * 16));
  }

  /// Which of the eight tokens is in a column of the result.
  __device__ static int token(int col) { return col; }
  /// Which of the warp's features is in row `row` of the result's `octet`-th eight.
  __device__ static int feature(int octet, int row) { return 8 * octet + row; }
};

template <bool kTransposed>
struct Bf16Tile : PlainOrder {
  static constexpr bool kPacked = false;
  static constexpr int kDepth = 64;
  using Tile = std::conditional_t<kTransposed, FixedTile<kDepth, 2 * kBlockFeatures>,
                                  FixedTile<kBlockFeatures, 2 * kDepth>>;
  static constexpr int kBytes = Tile::kBytes;

  Tile tile;

  __device__ explicit Bf16Tile(uint32_t base) : tile{base} {}

  __device__ void fill(const MatrixRows& rows, int feature, int depth) const {
    const Window whole{rows.matrix.data, 2 * rows.cols, rows.first + rows.count, 2 * rows.cols};
    tile.template fill<kMatmulThreads>(kTransposed ? whole.from(rows.first + depth, 2 * feature)
                                                   : whole.from(rows.first + feature, 2 * depth));
  }

  __device__ Slab load(int slab) const {
    Slab loaded;
    unrolled<2, 2>([&](int m, int k) {
      const int feature = warp_index() * kWarpFeatures + 16 * m;
      const int depth = slab * kSlab + 16 * k;
      loaded.squares[m][k] =
          kTransposed ? left_by_columns(tile, depth, feature) : left_by_rows(tile, feature, depth);
    });
    return loaded;
  }
};

/// 128 x 128 codes and their scales, as the file has them.
struct Nvfp4Storage {
  static constexpr bool kPacked = true;
  static constexpr int kDepth = kBlockFeatures;
  using Codes = FixedTile<kDepth, kDepth / 2>;
  using Scales = FixedTile<kDepth, kDepth / kNvfp4Block>;
  static constexpr int kBytes = Codes::kBytes + Scales::kBytes;

  Codes codes;
  Scales scales;

  __device__ explicit Nvfp4Storage(uint32_t base) : codes{base}, scales{base + Codes::kBytes} {}

  __device__ void fill_from(const MatrixRows& rows, int row, int col) const {
    codes.fill<kMatmulThreads>(rows.packed<2>(rows.matrix.data, row, col));
    scales.fill<kMatmulThreads>(rows.packed<kNvfp4Block>(rows.matrix.block_scales, row, col));
  }

  __device__ uint32_t scale_word(int row, int byte) const {
    return *shared_pointer<const uint32_t>(scales.at(row, byte));
  }
};

/// A lane gets eight consecutive codes of a row, and so takes the same eight of a token's values.
struct Nvfp4Tile : Nvfp4Storage {
  using Nvfp4Storage::Nvfp4Storage;

  template <typename Tile>
  __device__ static Fragment load_tokens(const Tile& tile, int first, int slab) {
    const int lane = lane_index();
    const uint32_t address = tile.at(first + token(lane / 4), slab * 2 * kSlab + lane % 4 * 16);
    const uint4 words = *shared_pointer<const uint4>(address);
    return {words.x, words.y, words.z, words.w};
  }

  /// Lanes that load together take tokens four apart, which lie in different banks.
  __device__ static int token(int col) { return col / 2 + col % 2 * 4; }
  __device__ static int feature(int octet, int row) { return PlainOrder::feature(octet, row); }

  __device__ void fill(const MatrixRows& rows, int feature, int depth) const {
    fill_from(rows, feature, depth);
  }

  __device__ Slab load(int slab) const {
    const int lane = lane_index();
    const int first = warp_index() * kWarpFeatures;
    const Fragment words = load_matrices<false>(codes.at(first + lane, slab * kSlab / 2));
    Slab loaded;
    unrolled<4>([&](int octet) {
      // One word holds the scales of two slabs, and both are widened at once.
      const int block = lane % 4 / 2;
      const uint32_t word = scale_word(first + feature(octet, lane / 4), slab / 2 * 4);
      const uint32_t both = widen_scales(word, 0, block, block + 2);
      const uint32_t scale = __byte_perm(both, 0, slab % 2 == 0 ? 0x1010 : 0x3232);
      const Fragment pairs = decode_neighbours(words[octet], scale);
      unrolled<4>(
          [&](int i) { loaded.squares[octet / 2][i / 2][octet % 2 + i % 2 * 2] = pairs[i]; });
    });
    return loaded;
  }
};

/// Transposing the codes in 16-bit units hands a lane four consecutive features of two consecutive
/// rows, and a pair along the depth is what the instruction wants.
struct TransposedNvfp4Tile : Nvfp4Storage, PlainOrder {
  using Nvfp4Storage::Nvfp4Storage;

  __device__ static int feature(int octet, int row) { return 4 * row + octet; }

  __device__ void fill(const MatrixRows& rows, int feature, int depth) const {
    fill_from(rows, depth, feature);
  }

  __device__ Slab load(int slab) const {
    const int lane = lane_index();
    const int first = warp_index() * kWarpFeatures;
    const Fragment words = load_matrices<true>(codes.at(slab * kSlab + lane, first / 2));
    const int block = (first + feature(0, lane / 4)) / static_cast<int>(kNvfp4Block);
    Slab loaded;
    unrolled<4>([&](int i) {
      const int row = slab * kSlab + 8 * i + lane % 4 * 2;
      const uint32_t scale =
          widen_scales(scale_word(row, block / 4 * 4), scale_word(row + 1, block / 4 * 4),
                       block % 4, block % 4 + 4);
      const Fragment pairs = decode_halves(words[i], scale);
      unrolled<4>([&](int octet) {
        loaded.squares[octet / 2][i / 2][octet % 2 + i % 2 * 2] = pairs[octet];
      });
    });
    return loaded;
  }
};

}  // namespace nybble::cuda
