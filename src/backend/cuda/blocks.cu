// Rounding activations to NVFP4, and the statistics that calibration and pruning take of them.

#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"
#include "backend/rounded_block.h"

namespace nybble::cuda {
namespace {

constexpr int kBlock = kNvfp4Block;

/// A block a row.
__global__ void row_norms_kernel(const bf16* x, int cols, float* norms, float* largest) {
  float square = 0;
  float most = 0;
  for_own_packs(cols, [&](int col, int count) {
    const Pack values = load(x + int64_t{blockIdx.x} * cols + col, count);
    most = largest_magnitude(values, most);
    for (const float value : values.values) {
      square += value * value;
    }
  });
  square = block_sum(square);
  most = block_max(most);
  if (threadIdx.x == 0) {
    norms[blockIdx.x] = sqrtf(square);
    largest[blockIdx.x] = most;
  }
}

}  // namespace

void round_activations(const Device& device, const Tensor& x, float scale, const Tensor& y,
                       const Tensor& counts) {
  const bf16* in = activations(x);
  bf16* out = activations(y);
  auto* sums = counts.data<unsigned long long>();
  const int64_t blocks = x.size() / kBlock;
  for_each(device, blocks, [=] __device__(int64_t block) {
    const int64_t first = block * kBlock;
    const Pack low = load(in + first, kPack);
    const Pack high = load(in + first + kPack, kPack);
    const RoundedBlock rounded(largest_magnitude(low, largest_magnitude(high)), scale);
    store(out + first, kPack, make_pack([&](int i) { return rounded(low[i]); }));
    store(out + first + kPack, kPack, make_pack([&](int i) { return rounded(high[i]); }));
    if (sums != nullptr && rounded.saturated()) {
      atomicAdd(sums, 1);
    }
    if (sums != nullptr && block == 0) {
      sums[1] += blocks;
    }
  });
}

void row_norms(const Device& device, const Tensor& x, const Tensor& norms, const Tensor& largest) {
  launch(device, row_norms_kernel, block_a_row(x.shape()), activations(x),
         static_cast<int>(x.cols()), norms.data<float>(), largest.data<float>());
}

}  // namespace nybble::cuda
