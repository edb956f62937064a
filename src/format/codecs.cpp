#include "format/codecs.h"

#include <cstring>

#include "core/dtype.h"

namespace nybble {
namespace {

template <float (*Widen)(uint16_t)>
void decode_halves(const std::byte* data, int64_t count, float* values) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, data + 2 * i, sizeof(bits));
    values[i] = Widen(bits);
  }
}

void decode_blocks(const HostMatrix& matrix, int64_t first, int64_t count, float* values) {
  const auto* codes = reinterpret_cast<const uint8_t*>(matrix.data) + first / 2;
  const uint8_t* scales = matrix.block_scales + first / kNvfp4Block;
  for (int64_t block = 0; block < count / kNvfp4Block; ++block) {
    const float scale = e4m3_to_float(scales[block]) * matrix.global_scale;
    for (int64_t i = block * kNvfp4Block; i < (block + 1) * kNvfp4Block; i += 2) {
      values[i] = e2m1_to_float(codes[i / 2]) * scale;
      values[i + 1] = e2m1_to_float(codes[i / 2] >> 4) * scale;
    }
  }
}

}  // namespace

std::string_view encoding_name(Encoding encoding) {
  constexpr std::array<std::string_view, 4> kNames = {"f32", "f16", "bf16", "nvfp4"};
  return kNames[static_cast<size_t>(encoding)];
}

void decode_rows(const HostMatrix& matrix, int64_t begin, int64_t count, float* values) {
  const int64_t first = begin * matrix.shape.cols;
  const int64_t size = count * matrix.shape.cols;
  switch (matrix.encoding) {
    case Encoding::f32:
      std::copy_n(matrix.data + 4 * first, 4 * size, reinterpret_cast<std::byte*>(values));
      break;
    case Encoding::f16:
      decode_halves<f16_to_float>(matrix.data + 2 * first, size, values);
      break;
    case Encoding::bf16:
      decode_halves<bf16_to_float>(matrix.data + 2 * first, size, values);
      break;
    case Encoding::nvfp4:
      decode_blocks(matrix, first, size, values);
      break;
  }
}

std::vector<float> decode_matrix(const HostMatrix& matrix) {
  std::vector<float> values(matrix.shape.size());
  decode_rows(matrix, 0, matrix.shape.rows, values.data());
  return values;
}

}  // namespace nybble
