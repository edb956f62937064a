#include "format/region.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include "core/error.h"
#include "format/codecs.h"
#include "format/fp8.h"

namespace nybble {
namespace {

/// What the first `cols` elements of a row take.
HostMatrix row_of(const HostMatrix& matrix, int64_t cols) {
  return {.encoding = matrix.encoding, .shape = {1, cols}};
}

void copy_rows(const void* from, int64_t stride, int64_t bytes, int64_t rows, std::byte* to) {
  for (int64_t row = 0; row < rows && bytes > 0; ++row) {
    std::copy_n(static_cast<const std::byte*>(from) + row * stride, bytes, to + row * bytes);
  }
}

HostMatrix cut(const HostMatrix& whole, const Region& region) {
  const auto [rows, cols] = region.shape;
  require(whole.encoding != Encoding::nvfp4 ||
              (region.first_col % kNvfp4Block == 0 && cols % kNvfp4Block == 0),
          "columns ", region.first_col, " to ", region.first_col + cols,
          " cut through blocks of NVFP4");
  const HostMatrix row = row_of(whole, whole.shape.cols);
  const HostMatrix before = row_of(whole, region.first_col);
  HostMatrix part = whole;
  part.shape = region.shape;
  part.data += region.first_row * row.data_bytes() + before.data_bytes();
  part.block_scales += region.first_row * row.scale_bytes() + before.scale_bytes();
  if (cols == whole.shape.cols) {
    return part;
  }

  const HostMatrix kept = row_of(whole, cols);
  const auto copy =
      std::make_shared<std::vector<std::byte>>(part.data_bytes() + part.scale_bytes());
  std::byte* scales = copy->data() + part.data_bytes();
  copy_rows(part.data, row.data_bytes(), kept.data_bytes(), rows, copy->data());
  copy_rows(part.block_scales, row.scale_bytes(), kept.scale_bytes(), rows, scales);
  part.data = copy->data();
  part.block_scales = part.scale_bytes() > 0 ? reinterpret_cast<const uint8_t*>(scales) : nullptr;
  part.owner = copy;
  return part;
}

/// As bytes, the finite scales that are not negative are those below the first NaN.
void check_block_scales(const StoredTensor& tensor, const HostMatrix& part, int64_t first_row) {
  const uint8_t* scales = part.block_scales;
  const int64_t count = part.scale_bytes();
  uint8_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, scales[i]);
  }
  if (largest >= kE4m3Nan) {
    const int64_t place = std::find(scales, scales + count, largest) - scales;
    fail(tensor.file->path().string(), ": ", tensor.name, " is ", tensor.description(),
         " and has a ", std::isnan(e4m3_to_float(largest)) ? "NaN" : "negative", " scale in row ",
         first_row + place * kNvfp4Block / part.shape.cols, ": quantize the model again");
  }
}

float read_global_scale(const StoredMatrix& stored) {
  const StoredTensor& tensor = *stored.global_scale;
  const float value = tensor.floats().front();
  const float scale = stored.packing == Packing::compressed_tensors ? 1 / value : value;
  if (!std::isfinite(value) || !std::isfinite(scale) || scale < 0) {
    fail(tensor.file->path().string(), ": ", tensor.name, " is ", tensor.description(),
         " and holds ", value, ", which is not a valid scale");
  }
  return scale;
}

HostMatrix whole_nvfp4(const StoredMatrix& stored) {
  // A shard may end between a weight and its scales.
  const auto files = std::make_shared<const std::array<std::shared_ptr<const MappedFile>, 2>>(
      std::array{stored.weight->file, stored.block_scales->file});
  return {.encoding = Encoding::nvfp4,
          .shape = {stored.weight->shape[0], 2 * stored.weight->shape[1]},
          .data = stored.weight->data,
          .block_scales = reinterpret_cast<const uint8_t*>(stored.block_scales->data),
          .global_scale = read_global_scale(stored),
          .owner = files};
}

}  // namespace

HostMatrix read_region(const StoredMatrix& stored, const Region& region, ThreadPool* threads) {
  if (stored.packing == Packing::plain) {
    return cut(stored.weight->as_matrix(), region);
  }
  if (stored.packing == Packing::fp8) {
    return widen_fp8(stored, region, threads);
  }
  HostMatrix part = cut(whole_nvfp4(stored), region);
  check_block_scales(*stored.block_scales, part, region.first_row);
  return part;
}

}  // namespace nybble
