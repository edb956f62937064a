// Looking up rows of a table, and the gradient of that.

#include "backend/cuda/hopper/tiling.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/nvfp4.cuh"
#include "backend/cuda/pack.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

/// Eight elements of an NVFP4 matrix, from an index that is a multiple of eight.
__device__ Pack decode_pack(const DeviceMatrix& matrix, int64_t index) {
  const uint32_t word = reinterpret_cast<const uint32_t*>(matrix.data)[index / kPack];
  const uint32_t scale = widen_scales(matrix.block_scales[index / kNvfp4Block], 0, 0, 0);
  const Fragment pairs = decode_neighbours(word, scale);
  return make_pack(
      [&](int i) { return half_of(pairs[i / 2], i % 2) * kNvfp4Correction * matrix.global_scale; });
}

/// A block a row of dy. Only the first row with each id works: it adds all rows with that id, in
/// order, looking through 256 ids at a time.
__global__ void embed_gradient_kernel(const bf16* dy, const int* ids, int cols, float* dtable) {
  const int own = blockIdx.x;
  const int count = gridDim.x;
  const int id = ids[own];
  for (int first = 0; first < own; first += kThreads) {
    const int row = first + threadIdx.x;
    if (__syncthreads_or(row < own && ids[row] == id) != 0) {
      return;
    }
  }

  __shared__ unsigned matches[kThreads / kWarp];
  for (int first = own; first < count; first += kThreads) {
    const int row = first + threadIdx.x;
    const unsigned votes = __ballot_sync(kAllLanes, row < count && ids[row] == id);
    if (__syncthreads_or(votes != 0) == 0) {
      continue;
    }
    if (lane_index() == 0) {
      matches[warp_index()] = votes;
    }
    __syncthreads();
    for_own_packs(cols, [&](int col, int width) {
      float* to = dtable + int64_t{id} * cols + col;
      Pack sum = load(to, width);
      for (int warp = 0; warp < kThreads / kWarp; ++warp) {
        for (unsigned rest = matches[warp]; rest != 0; rest &= rest - 1) {
          const int64_t match = first + warp * kWarp + __ffs(rest) - 1;
          sum = sum + load(dy + match * cols + col, width);
        }
      }
      store(to, width, sum);
    });
  }
}

}  // namespace

void embed(const Device& device, const DeviceWeight& table, const Tensor& ids, const Tensor& y) {
  const DeviceMatrix matrix = table.stack().first;
  if (table.tiled()) {
    hopper::decode_rows(device, matrix.data, ids, matrix.global_scale, y);
    return;
  }
  const int64_t cols = table.shape().cols;
  const int* rows = ids.data<int>();
  const Floats out(y);
  for_each_pack(device, y.shape(), [=] __device__(Place at) {
    const int64_t index = rows[at.row] * cols + at.col;
    out.store(at.index, at.count,
              matrix.block_scales != nullptr
                  ? decode_pack(matrix, index)
                  : load(reinterpret_cast<const bf16*>(matrix.data) + index, at.count));
  });
}

void embed_gradient(const Device& device, const Tensor& dy, const Tensor& ids,
                    const Tensor& dtable) {
  launch(device, embed_gradient_kernel, {.x = dy.rows(), .threads = kThreads}, activations(dy),
         ids.data<int>(), static_cast<int>(dy.cols()), dtable.data<float>());
}

}  // namespace nybble::cuda
