#pragma once

// How attention and the indexer find keys, and score them a chunk at a time.

#include <cstdint>

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {

constexpr int64_t kChunk = 64;

/// Consecutive queries of one sequence that share a list of keys: every visible key, or one
/// query's selection.
struct QueryBlock {
  int64_t sequence = 0;
  int64_t token = 0;  ///< the first
  int64_t queries = 0;
  int64_t keys = 0;                   ///< that the last query sees
  const int32_t* selected = nullptr;  ///< their positions; null: from zero up

  int64_t visible(int64_t query) const { return keys - (queries - 1 - query); }
};

/// The block of at most `most` queries that starts at `token`. `selection` may be absent.
QueryBlock query_block(const KeyLayout& layout, const Tensor& selection, int64_t token,
                       int64_t most);

/// Up to kChunk of a block's keys.
class KeyChunk {
 public:
  KeyChunk(const Kernels& kernels, const KeyLayout& layout, const QueryBlock& block, int64_t first);

  int64_t size() const { return size_; }

  /// scores [rows, size()] = x [rows, dim] times the transpose of `source`'s `dim` columns from
  /// `col`. The scores' rows have room for whole vectors.
  void score(const float* x, Extent extent, const Tensor& source, int64_t col, float* scores,
             int64_t stride) const;

  /// out [size(), dim] receives `source`'s `dim` columns from `col`.
  void widen(const Tensor& source, int64_t col, int64_t dim, float* out) const;

  /// Adds x [size(), dim] to the f32 `target`'s columns from `col`.
  void add_to(float* x, int64_t dim, const Tensor& target, int64_t col) const;

 private:
  /// How many keys from `key` on lie in consecutive rows.
  int64_t run_from(int64_t key) const;

  const Kernels* kernels_;
  int64_t size_;
  int32_t rows_[kChunk];
};

}  // namespace nybble::cpu
