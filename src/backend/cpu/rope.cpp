// Rotary position embedding. Threads take pieces of rows.

#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {

void CpuBackend::rope_angles(const Tensor& positions, const Tensor& frequencies, float magnitude,
                             const Tensor& angles) {
  const int64_t half = frequencies.size();
  parallel(positions.size(), rows_per_piece(16 * half), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const auto position = static_cast<float>(positions.data<int32_t>()[token]);
      float* row = angles.data<float>() + token * 2 * half;
      for (int64_t i = 0; i < half; ++i) {
        const float angle = position * frequencies.data<float>()[i];
        row[i] = std::cos(angle) * magnitude;
        row[half + i] = std::sin(angle) * magnitude;
      }
    }
  });
}

void CpuBackend::rope(const Tensor& x, const Tensor& angles, const Rotation& rotation,
                      const Tensor& y) {
  parallel(x.rows(), rows_per_piece(x.cols()), [&](int64_t begin, int64_t end) {
    if (angles.cols() < rotation.head_dim) {
      std::memmove(address(y, begin), address(x, begin), address(x, end) - address(x, begin));
    }
    const Turn turn = {.angles = angles.data<float>() + begin * angles.cols(),
                       .half = angles.cols() / 2,
                       .head_dim = rotation.head_dim,
                       .offset = rotation.offset,
                       .interleaved = rotation.interleaved,
                       .inverse = rotation.inverse};
    kernels_.rows->rotate({end - begin, x.cols()}, window(x, begin), turn, window(y, begin));
  });
}

}  // namespace nybble::cpu
