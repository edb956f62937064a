#pragma once

// Matrices in shared memory, and the copies that fill them.

#include "backend/cuda/mma.cuh"

namespace nybble::cuda {

/// The rest of a row-major matrix in device memory, from some element on. Counts bytes.
struct Window {
  const uint8_t* start;
  int64_t pitch;
  int rows;
  int row_bytes;

  __device__ Window from(int row, int byte) const {
    return {start + row * pitch + byte, pitch, rows - row, row_bytes - byte};
  }
};

__device__ inline Window window_of(const bf16* start, int64_t pitch, int rows, int cols) {
  return {reinterpret_cast<const uint8_t*>(start), 2 * pitch, rows, 2 * cols};
}

/// Copies `present` bytes from any address, and zeros up to `bytes`, a multiple of four.
__device__ __noinline__ inline void copy_unaligned(uint32_t to, const uint8_t* from, int present,
                                                   int bytes) {
  for (int begin = 0; begin < bytes; begin += 4) {
    uint32_t word = 0;
    unrolled<4>([&](int i) {
      if (begin + i < present) {
        word |= uint32_t{from[begin + i]} << (8 * i);
      }
    });
    *shared_pointer<uint32_t>(to + begin) = word;
  }
}

/// A tile of fixed shape. The 16-byte chunks of each row are permuted so that the same chunk of
/// eight consecutive rows lies in eight different groups of banks.
template <int kRows, int kRowBytes>
struct FixedTile {
  static constexpr int kBytes = kRows * kRowBytes;
  uint32_t base;

  __device__ uint32_t at(int row, int byte) const {
    int flip = 0;
    if constexpr (kRowBytes >= 128) {
      flip = row & 7;
    } else if constexpr (kRowBytes == 64) {
      flip = (row >> 1) & 3;
    }
    return base + row * kRowBytes + (byte ^ (flip << 4));
  }

  /// Starts filling the tile, with zeros beyond the window. All `kThreads` threads call it.
  template <int kThreads>
  __device__ void fill(const Window& window) const {
    constexpr int kChunk = kRowBytes >= 16 ? 16 : 4;
    constexpr int kChunksInRow = kRowBytes / kChunk;
    constexpr int kRowStep = kThreads / kChunksInRow;
    static_assert(kRows % kRowStep == 0 && kRowStep % 8 == 0);

    const int row = threadIdx.x / kChunksInRow;
    const int byte = threadIdx.x % kChunksInRow * kChunk;
    const Window own = window.from(row, byte);
    const int rows = own.row_bytes > 0 ? own.rows : 0;
    const uint32_t to = at(row, byte);
    const auto misfit = reinterpret_cast<uintptr_t>(window.start) | window.pitch | window.row_bytes;
    if (misfit % kChunk == 0) {
      const uint8_t* from = own.start;
#pragma unroll
      for (int i = 0; i < kRows; i += kRowStep) {
        copy_async<kChunk>(to + i * kRowBytes, from, i < rows);
        from += kRowStep * own.pitch;
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kRows; i += kRowStep) {
        copy_unaligned(to + i * kRowBytes, own.start + i * own.pitch, i < rows ? own.row_bytes : 0,
                       kChunk);
      }
    }
  }
};

/// A tile of bf16 rows whose width, a multiple of 16, is known at run time. Sixteen bytes after
/// each row spread the rows over the banks.
struct PaddedTile {
  uint32_t base;
  int cols;

  static constexpr int bytes(int rows, int cols) { return rows * (2 * cols + 16); }

  __device__ uint32_t at(int row, int byte) const { return base + bytes(row, cols) + byte; }
  __device__ PaddedTile from_row(int row) const { return {at(row, 0), cols}; }

  /// Starts filling row r from row source(r) of `matrix`, which is as wide as the tile, or with
  /// zeros if that is negative. The whole block calls it, and eight threads take each row.
  template <typename Source>
  __device__ void gather(int rows, const bf16* matrix, const Source& source) const {
    for (int row = threadIdx.x / 8; row < rows; row += blockDim.x / 8) {
      const int64_t index = source(row);
      const bf16* from = matrix + max(index, int64_t{0}) * cols;
      for (int col = threadIdx.x % 8 * 8; col < cols; col += 64) {
        copy_async<16>(at(row, 2 * col), from + col, index >= 0);
      }
    }
  }
};

}  // namespace nybble::cuda
