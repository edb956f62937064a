#include "nn/kv_cache.h"

#include <numeric>

namespace nybble {

KvCache::KvCache(Backend& backend, DType dtype, const CacheWidths& widths, Size size)
    : size_(size) {
  for (const std::vector<int64_t>& layer : widths) {
    std::vector<Tensor>& parts = rows_.emplace_back();
    for (const int64_t width : layer) {
      parts.push_back(backend.arena().persistent(dtype, {size.pages * size.page_size, width}));
    }
  }
}

int64_t KvCache::bytes_per_token(DType dtype, const CacheWidths& widths) {
  int64_t elements = 0;
  for (const std::vector<int64_t>& layer : widths) {
    elements = std::accumulate(layer.begin(), layer.end(), elements);
  }
  return elements * size_of(dtype);
}

}  // namespace nybble
