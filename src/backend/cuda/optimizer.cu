// The gradient's norm and the AdamW step.

#include <algorithm>

#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"
#include "backend/rounded_moments.h"

namespace nybble::cuda {
namespace {

/// Blocks take stretches of `values` in turn, and each writes its sum of them or of their squares.
template <bool kSquares>
__global__ void sum_kernel(const float* values, int64_t count, float* sums) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x * kPack;
  Pack partial{};
  for (int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kPack; first < count;
       first += step) {
    const Pack pack = load(values + first, static_cast<int>(min(count - first, int64_t{kPack})));
    partial = make_pack([&](int i) { return fmaf(pack[i], kSquares ? pack[i] : 1, partial[i]); });
  }
  float sum = 0;
  unrolled<kPack>([&](int i) { sum += partial[i]; });
  sum = block_sum(sum);
  if (threadIdx.x == 0) {
    sums[blockIdx.x] = sum;
  }
}

/// The two moments, in f32 or in bf16.
struct Moments {
  void* means;
  void* variances;
  bool narrow;
  uint64_t seed;

  __device__ float at(const void* moments, int64_t i) const {
    return narrow ? bf16_to_float(static_cast<const uint16_t*>(moments)[i])
                  : static_cast<const float*>(moments)[i];
  }

  __device__ void set(int64_t i, float mean, float variance) const {
    if (narrow) {
      const RoundedMoments rounded = RoundedMoments::of(mean, variance, seed, i);
      static_cast<uint16_t*>(means)[i] = rounded.mean;
      static_cast<uint16_t*>(variances)[i] = rounded.variance;
    } else {
      static_cast<float*>(means)[i] = mean;
      static_cast<float*>(variances)[i] = variance;
    }
  }
};

}  // namespace

void sum_squares(const Device& device, const Tensor& x, const Tensor& sum) {
  const int64_t blocks = std::min<int64_t>(ceil_div(x.size(), Grid{}.threads * kPack), 2048);
  const Tensor partials = device.scratch<float>(blocks);
  launch(device, sum_kernel<true>, {.x = blocks}, x.data<float>(), x.size(),
         partials.data<float>());
  launch(device, sum_kernel<false>, {}, partials.data<float>(), blocks, sum.data<float>());
}

void adamw(const Device& device, const AdamUpdate& update) {
  float* masters = update.master.data<float>();
  const float* gradients = update.gradient.data<float>();
  const Moments moments{update.mean.data(), update.variance.data(),
                        update.mean.dtype() == DType::bf16, update.rounding_seed};
  bf16* rounded = activations(update.rounded);
  const float gradient_scale = update.gradient_scale;
  const float beta1 = update.beta1;
  const float beta2 = update.beta2;
  const float epsilon = update.epsilon;
  const float decay = 1 - update.learning_rate * update.weight_decay;
  const float step_size = update.learning_rate / update.mean_correction;
  const float root_correction = sqrtf(update.variance_correction);
  for_each(device, update.master.size(), [=] __device__(int64_t i) {
    const float gradient = gradients[i] * gradient_scale;
    const float mean = beta1 * moments.at(moments.means, i) + (1 - beta1) * gradient;
    const float variance =
        beta2 * moments.at(moments.variances, i) + (1 - beta2) * gradient * gradient;
    const float master =
        masters[i] * decay - step_size * mean / (sqrtf(variance) / root_correction + epsilon);
    moments.set(i, mean, variance);
    masters[i] = master;
    if (rounded != nullptr) {
      rounded[i] = master;
    }
  });
}

}  // namespace nybble::cuda
