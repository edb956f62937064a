#pragma once

#include <span>
#include <vector>

#include "nn/kv_cache.h"
#include "ops/rearrange.h"

namespace nybble {

using Token = int32_t;

/// Consecutive tokens of one sequence.
struct Segment {
  std::span<const Token> tokens;
  int64_t first_position = 0;      ///< the cache holds what comes before
  std::span<const int32_t> pages;  ///< the sequence's pages in the cache, these tokens' included
  int32_t owner = -1;              ///< its adapter's place in a mixed batch's list; -1 for none
};

/// Segments packed end to end on the device, with no padding.
struct Batch {
  Tensor tokens;  ///< i32
  Tensor
      outputs;  ///< i32: the distinct rows whose final states are wanted; absent for all in order
  KeyLayout layout;
  const KvCache* cache = nullptr;  ///< without one, every segment is a whole sequence
  Tensor cache_rows;               ///< i32: where the cache keeps each token
  Tensor owners;                   ///< i32, with a cache: each token's segment's owner
  Tensor memory;                   ///< what all of these lie in
  std::vector<int32_t> offsets;    ///< the layout's, on the host

  /// The same batch with only `count` rows from `begin` as queries. All rows are still keys.
  Batch with_queries(Backend& backend, int64_t begin, int64_t count) const;

  /// Makes this batch's keys (or values) visible, and returns what `recall` takes.
  Var remember(const Context& ctx, size_t layer, size_t part, const Var& fresh) const;
  /// The same for keys that are yet to be joined.
  Var remember(const Context& ctx, size_t layer, size_t part, const Columns& left,
               const Columns& right) const;
  /// The rows that `layout` points into, of which those in the optional `selection` will be read.
  /// They last until the same part is next recalled.
  Var recall(const Context& ctx, size_t part, const Var& remembered, const Tensor& selection) const;
};

/// Lets batches with equally many segments, tokens and outputs have the same shapes and addresses.
struct BatchFrame {
  int64_t max_keys = 0;  ///< the least that the layout provides for
  Tensor memory;         ///< optional: an earlier batch's, to be overwritten
};

Batch pack_batch(Backend& backend, std::span<const Segment> segments,
                 const std::vector<int32_t>& outputs, const KvCache* cache,
                 const BatchFrame& frame = {});

}  // namespace nybble
