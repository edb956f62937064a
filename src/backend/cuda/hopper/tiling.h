#pragma once

// NVFP4 as Hopper's products keep it: the same 4.5 bits a weight, in an order that is quick to
// decode for x Wᵀ and for x W alike. tiling.cuh gives the layout.

#include <cstdint>

#include "backend/cuda/device.h"
#include "backend/cuda/weight.h"

namespace nybble::cuda::hopper {

/// A matrix is cut into tiles of this many rows and columns, which are stored row by row.
constexpr int kSide = 64;
constexpr int kCodeBytes = kSide * kSide / 2;
constexpr int kTileBytes = kCodeBytes + kSide * kSide / kNvfp4Block;

/// Writes the tiles of a matrix that is in its file's order. A global scale of zero is applied.
void make_tiles(const Device& device, const DeviceMatrix& matrix, Shape shape, uint8_t* tiles);

/// Row i of y is `scale` times row ids[i], or row i without ids, before the global scale.
void decode_rows(const Device& device, const uint8_t* tiles, const Tensor& ids, float scale,
                 const Tensor& y);

}  // namespace nybble::cuda::hopper
