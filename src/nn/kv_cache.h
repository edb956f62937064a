#pragma once

#include <vector>

#include "backend/backend.h"

namespace nybble {

/// For each layer, the widths of what it remembers of a token: keys and values, or a latent and
/// perhaps an indexer key.
using CacheWidths = std::vector<std::vector<int64_t>>;

/// Paged storage for attention's keys. Who owns which page is the scheduler's business.
class KvCache {
 public:
  struct Size {
    int64_t pages = 0;
    int64_t page_size = 0;
  };

  KvCache(Backend& backend, DType dtype, const CacheWidths& widths, Size size);

  static int64_t bytes_per_token(DType dtype, const CacheWidths& widths);

  Size size() const { return size_; }
  /// [pages * page_size, width]
  const Tensor& rows(size_t layer, size_t part) const { return rows_.at(layer).at(part); }

 private:
  Size size_;
  std::vector<std::vector<Tensor>> rows_;
};

}  // namespace nybble
