// To tiles and from them. A thread takes one row of a square's units.

#include "backend/cuda/hopper/tiling.cuh"
#include "backend/cuda/pack.cuh"

namespace nybble::cuda::hopper {
namespace {

__device__ int64_t tile_offset(int64_t row, int64_t col, int64_t cols) {
  return (row / kSide * (cols / kSide) + col / kSide) * kTileBytes;
}

/// Sixteen codes and their scale, as a tile keeps them.
struct Block {
  uint64_t codes;
  uint8_t scale;

  __device__ Block(const DeviceMatrix& matrix, int64_t index) {
    const uint32_t stored = matrix.block_scales[index];
    const uint32_t magnitude = stored & 0x7F;
    const bool is_nan = magnitude == 0x7F;
    codes = reinterpret_cast<const uint64_t*>(matrix.data)[index];
    if (magnitude == 0 || matrix.global_scale == 0) {
      codes = 0;
    } else if (stored != magnitude) {
      codes ^= 0x8888888888888888U;
    }
    scale = is_nan ? 0xFF : widen_scales(magnitude, 0, 0, 0) >> 4;
  }

  __device__ uint32_t code(int col) const { return codes >> (4 * col) & 15; }
};

}  // namespace

void make_tiles(const Device& device, const DeviceMatrix& matrix, Shape shape, uint8_t* tiles) {
  const int64_t blocks = shape.cols / kNvfp4Block;
  for_each(device, shape.rows / 2 * blocks, [=] __device__(int64_t index) {
    const int64_t row = index / blocks / 8 * 16 + index / blocks % 8;
    const int64_t block = index % blocks;
    const Block upper(matrix, row * blocks + block);
    const Block lower(matrix, (row + 8) * blocks + block);
    RawPack<uint16_t> units;
    unrolled<8>([&](int j) {
      units.values[j] = place_code(upper.code(j), 0) | place_code(lower.code(j), 1) |
                        place_code(upper.code(j + 8), 2) | place_code(lower.code(j + 8), 3);
    });

    uint8_t* tile = tiles + tile_offset(row, block * kNvfp4Block, shape.cols);
    const auto down = static_cast<int>(row % kSide);
    const auto across = static_cast<int>(block % 4);
    store_raw(reinterpret_cast<uint16_t*>(tile + units_offset(down, across)), kPack, units);
    tile[scale_offset(down, across)] = upper.scale;
    tile[scale_offset(down + 8, across)] = lower.scale;
  });
}

void decode_rows(const Device& device, const uint8_t* tiles, const Tensor& ids, float scale,
                 const Tensor& y) {
  const int* rows = ids.data<int>();
  const int64_t cols = y.cols();
  const Floats out(y);
  for_each_pack(device, y.shape(), [=] __device__(Place at) {
    const int64_t row = rows != nullptr ? rows[at.row] : at.row;
    const uint8_t* tile = tiles + tile_offset(row, at.col, cols);
    const auto down = static_cast<int>(row % kSide);
    const auto across = static_cast<int>(at.col % kSide / 16);
    const auto* units = reinterpret_cast<const uint32_t*>(tile + units_offset(down, across));
    const uint32_t scales = widen_tile_scales(tile[scale_offset(down, across)], 0, 0);
    const auto quarter = static_cast<int>(at.col / 8 % 2 * 2 + row / 8 % 2);
    out.store(at.index, at.count, make_pack([&](int i) {
                const uint32_t pair = decode_units(units[i / 2], scales, scales)[quarter];
                return half_of(pair, i % 2) * kNvfp4Correction * scale;
              }));
  });
}

}  // namespace nybble::cuda::hopper
