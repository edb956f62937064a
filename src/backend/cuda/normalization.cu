// RMS and layer normalization. A block takes a row. rms_norm keeps it in registers; the others read
// it once for each sum that they need, and once more to write the result.

#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"
#include "backend/cuda/whole_packs.cuh"

namespace nybble::cuda {
namespace {

struct Problem {
  const bf16* x;
  const float* gain;
  float epsilon;
  int cols;

  __device__ int64_t start() const { return int64_t{blockIdx.x} * cols; }
  __device__ Pack input(int col, int count) const { return load(x + start() + col, count); }

  /// The row's mean of terms(col, count), a pack whose elements past `count` are ignored.
  template <typename Terms>
  __device__ float mean(const Terms& terms) const {
    float sum = 0;
    for_own_packs(cols, [&](int col, int count) {
      const Pack pack = terms(col, count);
      unrolled<kPack>([&](int i) { sum += i < count ? pack[i] : 0; });
    });
    return block_sum(sum) / static_cast<float>(cols);
  }

  __device__ float inverse_deviation(float centre) const {
    const float variance = mean([&](int col, int count) {
      const Pack values = input(col, count);
      return make_pack([&](int i) { return (values[i] - centre) * (values[i] - centre); });
    });
    return 1 / sqrtf(variance + epsilon);
  }
};

Problem describe(const Tensor& x, const Tensor& gain, float epsilon) {
  return {activations(x), gain.data<float>(), epsilon, static_cast<int>(x.cols())};
}

/// A thread's packs of a stretch of one row, all loaded before any is used.
template <typename T, bool kWhole>
struct Held {
  static constexpr int kPacks = 3;
  RawPack<T> packs[kPacks];

  __device__ static int stretch() { return kPacks * kPack * static_cast<int>(blockDim.x); }

  __device__ static int column(int first, int i) {
    return first + static_cast<int>(i * blockDim.x + threadIdx.x) * kPack;
  }

  /// Calls body(i, col, count) for the packs in the stretch from column `first`.
  template <typename Body>
  __device__ static void for_each(int first, int cols, const Body& body) {
    unrolled<kPacks>([&](int i) {
      if (const int col = column(first, i); col < cols) {
        body(i, col, cols - col);
      }
    });
  }

  /// Packs past the end of the row get its first.
  __device__ void fetch(const T* row, int first, int cols) {
    unrolled<kPacks>([&](int i) {
      const int col = column(first, i) < cols ? column(first, i) : 0;
      packs[i] = Packs<kWhole>::load(row + col, cols - col);
    });
  }

  __device__ Pack operator[](int i) const { return widen_pack(packs[i]); }
};

/// With `kAdds` it normalizes x + addend, which it also writes to `sum`.
template <bool kAdds, bool kWhole>
__global__ void __launch_bounds__(Grid{}.threads)
    rms_norm_kernel(const Problem p, const bf16* addend, bf16* sum, bf16* y) {
  if (blockIdx.x == 0) {
    for_own_packs(p.cols, [&](int col, int) { prefetch_line(p.gain + col); });
  }
  await_inputs_briefly();

  Held<bf16, kWhole> x{};
  Held<float, kWhole> gains{};
  gains.fetch(p.gain, 0, p.cols);
  float squares = 0;
  for (int first = 0; first < p.cols; first += x.stretch()) {
    x.fetch(p.x + p.start(), first, p.cols);
    Held<bf16, kWhole> other{};
    if constexpr (kAdds) {
      other.fetch(addend + p.start(), first, p.cols);
    }
    x.for_each(first, p.cols, [&](int i, int col, int count) {
      if constexpr (kAdds) {
        x.packs[i] = narrow_pack<bf16>(x[i] + other[i]);
        Packs<kWhole>::store(sum + p.start() + col, count, x.packs[i]);
      }
      const Pack values = x[i];
      unrolled<kPack>([&](int j) { squares = fmaf(values[j], values[j], squares); });
    });
  }
  const float inverse = 1 / sqrtf(block_sum(squares) / static_cast<float>(p.cols) + p.epsilon);

  for (int first = 0; first < p.cols; first += x.stretch()) {
    if (p.cols > x.stretch()) {
      x.fetch((kAdds ? sum : p.x) + p.start(), first, p.cols);
      gains.fetch(p.gain, first, p.cols);
    }
    x.for_each(first, p.cols, [&](int i, int col, int count) {
      const Pack values = x[i];
      const Pack gain = gains[i];
      const Pack normed = make_pack([&](int j) { return values[j] * inverse * gain[j]; });
      Packs<kWhole>::store(y + p.start() + col, count, narrow_pack<bf16>(normed));
    });
  }
}

__global__ void layer_norm_kernel(const Problem p, const float* biases, bf16* y) {
  if (blockIdx.x == 0) {
    for_own_packs(p.cols, [&](int col, int) {
      prefetch_line(p.gain + col);
      prefetch_line(biases + col);
    });
  }
  await_inputs_briefly();
  const float centre = p.mean([&](int col, int count) { return p.input(col, count); });
  const float inverse = p.inverse_deviation(centre);
  for_own_packs(p.cols, [&](int col, int count) {
    const Pack x = p.input(col, count);
    const Pack gain = load(p.gain + col, count);
    const Pack bias = load(biases + col, count);
    store(y + p.start() + col, count,
          make_pack([&](int i) { return (x[i] - centre) * inverse * gain[i] + bias[i]; }));
  });
}

/// Also records each row's inverse root mean square, for the gain's gradient.
__global__ void rms_norm_gradient_kernel(const Problem p, const bf16* dy, bf16* dx,
                                         float* inverses) {
  const auto dnormed = [&](int col, int count) {
    const Pack gradient = load(dy + p.start() + col, count);
    const Pack gain = load(p.gain + col, count);
    return make_pack([&](int i) { return gradient[i] * gain[i]; });
  };
  const float inverse = p.inverse_deviation(0);
  const float along = p.mean([&](int col, int count) {
    const Pack x = p.input(col, count);
    const Pack gradient = dnormed(col, count);
    return make_pack([&](int i) { return gradient[i] * x[i] * inverse; });
  });
  for_own_packs(p.cols, [&](int col, int count) {
    const Pack x = p.input(col, count);
    const Pack gradient = dnormed(col, count);
    store(dx + p.start() + col, count,
          make_pack([&](int i) { return inverse * (gradient[i] - x[i] * inverse * along); }));
  });
  if (threadIdx.x == 0) {
    inverses[blockIdx.x] = inverse;
  }
}

Grid early_block_a_row(const Tensor& x) {
  Grid grid = block_a_row(x.shape());
  grid.starts_early = true;
  return grid;
}

}  // namespace

void rms_norm(const Device& device, const Tensor& x, const Tensor& gain, float epsilon,
              const Tensor& y) {
  const auto kernel =
      have_whole_packs({x, gain, y}) ? rms_norm_kernel<false, true> : rms_norm_kernel<false, false>;
  launch(device, kernel, early_block_a_row(x), describe(x, gain, epsilon), nullptr, nullptr,
         activations(y));
}

void add_rms_norm(const Device& device, const Tensor& a, const Tensor& b, const Tensor& gain,
                  float epsilon, const Tensor& sum, const Tensor& y) {
  const auto kernel = have_whole_packs({a, b, gain, sum, y}) ? rms_norm_kernel<true, true>
                                                             : rms_norm_kernel<true, false>;
  launch(device, kernel, early_block_a_row(a), describe(a, gain, epsilon), activations(b),
         activations(sum), activations(y));
}

void rms_norm_gradient(const Device& device, const Tensor& x, const Tensor& gain, float epsilon,
                       const Tensor& dy, const Tensor& dx, const Tensor& dgain) {
  const Problem p = describe(x, gain, epsilon);
  const bf16* gradients = activations(dy);
  const Tensor scratch = device.scratch<float>(x.rows());
  float* inverses = scratch.data<float>();
  launch(device, rms_norm_gradient_kernel, block_a_row(x.shape()), p, gradients, activations(dx),
         inverses);
  if (dgain) {
    const auto element = [=] __device__(int64_t row, int64_t col) -> float {
      const int64_t index = row * p.cols + col;
      return static_cast<float>(gradients[index]) * static_cast<float>(p.x[index]) * inverses[row];
    };
    add_column_sums(device, x.shape(), element, dgain);
  }
}

void layer_norm(const Device& device, const Tensor& x, const Tensor& gain, const Tensor& bias,
                float epsilon, const Tensor& y) {
  launch(device, layer_norm_kernel, early_block_a_row(x), describe(x, gain, epsilon),
         bias.data<float>(), activations(y));
}

}  // namespace nybble::cuda
