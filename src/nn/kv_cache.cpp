#include "nn/kv_cache.h"

#include <algorithm>

#include "backend/packed_keys.h"

namespace nybble {
namespace {

/// The widths of the rows that an FP8 cache's layers share: a part is as wide in each that has it.
std::vector<int64_t> unpacked_widths(const CacheWidths& widths, KvFormat format) {
  if (format != KvFormat::fp8 || widths.empty()) {
    return {};
  }
  return std::ranges::max(widths, {}, &std::vector<int64_t>::size);
}

}  // namespace

KvCache::KvCache(Backend& backend, DType dtype, const CacheWidths& widths, Size size,
                 KvFormat format)
    : size_(size), format_(format) {
  const auto allocate = [&](DType type, int64_t width) {
    return backend.arena().persistent(type, {size.pages * size.page_size, width});
  };
  for (const std::vector<int64_t>& layer : widths) {
    std::vector<Tensor>& parts = rows_.emplace_back();
    for (const int64_t width : layer) {
      parts.push_back(format == KvFormat::fp8 ? allocate(DType::i32, packed_key_words(width))
                                              : allocate(dtype, width));
    }
  }
  for (const int64_t width : unpacked_widths(widths, format)) {
    unpacked_.push_back(allocate(dtype, width));
  }
}

int64_t KvCache::bytes_per_token(DType dtype, const CacheWidths& widths, KvFormat format) {
  int64_t bytes = 0;
  for (const std::vector<int64_t>& layer : widths) {
    for (const int64_t width : layer) {
      bytes += format == KvFormat::fp8 ? packed_key_words(width) * size_of(DType::i32)
                                       : width * size_of(dtype);
    }
  }
  for (const int64_t width : unpacked_widths(widths, format)) {
    bytes += width * size_of(dtype);
  }
  return bytes;
}

}  // namespace nybble
