#pragma once

#include <vector>

#include "backend/backend.h"

namespace nybble {

/// For each layer, the widths of what it remembers of a token: keys and values, or a latent and
/// perhaps an indexer key.
using CacheWidths = std::vector<std::vector<int64_t>>;

enum class KvFormat : uint8_t {
  activations,
  /// About half the size of bf16. Each layer widens the keys that it reads into rows that all
  /// layers share, so attention's kernels and their exactness are the same; but a pass without a
  /// cache, such as training's, has other bits.
  fp8,
};

/// Paged storage for attention's keys. Who owns which page is the scheduler's business.
class KvCache {
 public:
  struct Size {
    int64_t pages = 0;
    int64_t page_size = 0;
  };

  KvCache(Backend& backend, DType dtype, const CacheWidths& widths, Size size,
          KvFormat format = KvFormat::activations);

  static int64_t bytes_per_token(DType dtype, const CacheWidths& widths,
                                 KvFormat format = KvFormat::activations);

  Size size() const { return size_; }
  KvFormat format() const { return format_; }
  /// [pages * page_size, width], or as backend/packed_keys.h says
  const Tensor& rows(size_t layer, size_t part) const { return rows_.at(layer).at(part); }
  /// Where an FP8 cache widens one layer's part.
  const Tensor& unpacked(size_t part) const { return unpacked_.at(part); }

 private:
  Size size_;
  KvFormat format_;
  std::vector<Tensor> unpacked_;
  std::vector<std::vector<Tensor>> rows_;
};

}  // namespace nybble
