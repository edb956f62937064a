// The optimizer's kernels. Threads take pieces of elements.

#include <cmath>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/rounded_moments.h"

namespace nybble::cpu {

void CpuBackend::sum_squares(const Tensor& x, const Tensor& sum) {
  const Tensor pieces = empty(DType::f32, {1, ceil_div(x.size(), kPiece)});
  auto* sums = pieces.data<float>();
  parallel(x.size(), kPiece, [&](int64_t begin, int64_t end) {
    const Rows piece = window(x, 0, begin);
    kernels_.rows->dot({1, end - begin}, piece, piece, sums + begin / kPiece);
  });
  *sum.data<float>() = static_cast<float>(std::accumulate(sums, sums + pieces.size(), 0.0));
}

void CpuBackend::adamw(const AdamUpdate& update) {
  parallel(update.master.size(), kPiece, [&](int64_t begin, int64_t end) {
    thread_local Scratch memory[2];
    const bool narrow = update.mean.dtype() == DType::bf16;
    const auto in_f32 = [&](const Tensor& moment, Scratch& scratch) {
      if (!narrow) {
        return moment.data<float>() + begin;
      }
      float* wide = scratch.get(end - begin);
      kernels_.rows->convert({1, end - begin}, window(moment, 0, begin), window(wide, 0));
      return wide;
    };
    const AdamStep step = {.master = update.master.data<float>() + begin,
                           .gradient = update.gradient.data<float>() + begin,
                           .mean = in_f32(update.mean, memory[0]),
                           .variance = in_f32(update.variance, memory[1]),
                           .gradient_scale = update.gradient_scale,
                           .beta1 = update.beta1,
                           .beta2 = update.beta2,
                           .epsilon = update.epsilon,
                           .decay = 1 - update.learning_rate * update.weight_decay,
                           .step_size = update.learning_rate / update.mean_correction,
                           .root_correction = std::sqrt(update.variance_correction)};
    kernels_.rows->adamw(end - begin, step);
    for (int64_t i = begin; narrow && i < end; ++i) {
      const auto [mean, variance] = RoundedMoments::of(
          step.mean[i - begin], step.variance[i - begin], update.rounding_seed, i);
      update.mean.data<uint16_t>()[i] = mean;
      update.variance.data<uint16_t>()[i] = variance;
    }
    if (update.rounded) {
      kernels_.rows->convert({1, end - begin}, window(update.master, 0, begin),
                             window(update.rounded, 0, begin));
    }
  });
}

}  // namespace nybble::cpu
