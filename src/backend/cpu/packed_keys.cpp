// The FP8 KV cache's rows.

#include "backend/packed_keys.h"

#include <algorithm>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/widened.h"
#include "format/codecs.h"

namespace nybble::cpu {
namespace {

/// The distinct rows that the queries read.
std::vector<int64_t> rows_read(const KeyLayout& layout, const Tensor& selection) {
  std::vector<int64_t> rows;
  const auto add = [&](int64_t sequence, int64_t position) {
    const int32_t* pages = layout.pages.data<int32_t>() + sequence * layout.pages.cols();
    rows.push_back(pages[position / layout.page_size] + position % layout.page_size);
  };
  const auto* offsets = layout.offsets.data<int32_t>();
  for (int64_t sequence = 0; sequence + 1 < layout.offsets.size(); ++sequence) {
    const int64_t first = offsets[sequence];
    const int64_t end = offsets[sequence + 1];
    const int64_t keys = first < end ? layout.positions.data<int32_t>()[end - 1] + 1 : 0;
    if (selection && (end - first) * selection.cols() < keys) {
      for (int64_t i = first * selection.cols(); i < end * selection.cols(); ++i) {
        add(sequence, std::max(selection.data<int32_t>()[i], 0));
      }
      continue;
    }
    for (int64_t position = 0; position < keys; ++position) {
      add(sequence, position);
    }
  }
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return rows;
}

float& scale_of(const Tensor& packed, int64_t row) {
  return packed.data<float>()[(row + 1) * packed.cols() - 2];
}

}  // namespace

void CpuBackend::pack_keys(const Tensor& keys, const Tensor& rows, const Tensor& packed) {
  check_indices(rows, packed.rows(), "row");
  parallel(keys.rows(), rows_per_piece(4 * keys.cols()), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t row = rows.data<int32_t>()[token];
      const std::span<const float> values = widened(kernels_, keys, token);
      const float scale = packed_key_scale(largest_magnitude(values));
      std::ranges::transform(values, address(packed, row),
                             [&](float value) { return std::byte{float_to_e4m3(value / scale)}; });
      scale_of(packed, row) = scale;
    }
  });
}

void CpuBackend::unpack_keys(const Tensor& packed, const KeyLayout& layout, const Tensor& selection,
                             const Tensor& keys) {
  const std::vector<int64_t> rows = rows_read(layout, selection);
  const int64_t width = keys.cols();
  parallel(std::ssize(rows), rows_per_piece(4 * width), [&](int64_t begin, int64_t end) {
    thread_local Scratch memory;
    float* values = memory.get(width);
    for (int64_t i = begin; i < end; ++i) {
      const std::byte* bytes = address(packed, rows[i]);
      std::transform(bytes, bytes + width, values,
                     [](std::byte byte) { return e4m3_to_float(static_cast<uint8_t>(byte)); });
      kernels_.rows->scale_add({1, width}, scale_of(packed, rows[i]), window(values, width), {},
                               window(keys, rows[i]));
    }
  });
}

}  // namespace nybble::cpu
