// Rounding activations to NVFP4, and the statistics that calibration and pruning take of them.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/widened.h"
#include "backend/rounded_block.h"

namespace nybble::cpu {

void CpuBackend::round_activations(const Tensor& x, float scale, const Tensor& y,
                                   const Tensor& counts) {
  std::atomic<int64_t> saturated = 0;
  parallel(x.rows(), rows_per_piece(8 * x.cols()), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const std::span<float> values = widened(kernels_, x, row);
      for (size_t col = 0; col < values.size(); col += kNvfp4Block) {
        const std::span<float> block = values.subspan(col, kNvfp4Block);
        const RoundedBlock rounded(largest_magnitude(block), scale);
        std::ranges::transform(block, block.begin(), rounded);
        if (rounded.saturated()) {
          ++saturated;
        }
      }
      kernels_.rows->convert({1, x.cols()}, window(values.data(), x.cols()), window(y, row));
    }
  });
  if (counts) {
    int64_t sums[2];
    std::memcpy(sums, counts.data(), sizeof(sums));
    sums[0] += saturated;
    sums[1] += x.size() / kNvfp4Block;
    std::memcpy(counts.data(), sums, sizeof(sums));
  }
}

void CpuBackend::row_norms(const Tensor& x, const Tensor& norms, const Tensor& largest) {
  parallel(x.rows(), rows_per_piece(x.cols()), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float square = 0;
      kernels_.rows->dot({1, x.cols()}, window(x, row), window(x, row), &square);
      norms.data<float>()[row] = std::sqrt(square);
      largest.data<float>()[row] = largest_magnitude(widened(kernels_, x, row));
    }
  });
}

}  // namespace nybble::cpu
