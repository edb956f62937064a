#include "nn/batch.h"

#include <algorithm>
#include <utility>

#include "nn/parcel.h"

namespace nybble {
namespace {

/// Without a cache the pages are only a way to address the batch's own rows.
constexpr int64_t kUncachedPageSize = 64;

int64_t end_position(const Segment& segment) {
  return segment.first_position + std::ssize(segment.tokens);
}

}  // namespace

Batch Batch::with_queries(Backend& backend, int64_t begin, int64_t count) const {
  Batch narrowed = *this;
  if (count == tokens.size()) {
    return narrowed;
  }
  for (int32_t& offset : narrowed.offsets) {
    offset = static_cast<int32_t>(std::clamp<int64_t>(offset - begin, 0, count));
  }
  narrowed.layout.offsets = backend.upload(narrowed.offsets);
  narrowed.layout.sequences = layout.sequences.with_cols(1).row_range(begin, count);
  narrowed.layout.positions = layout.positions.with_cols(1).row_range(begin, count);
  return narrowed;
}

Var Batch::remember(const Context& ctx, size_t layer, size_t part, const Var& fresh) const {
  return cache == nullptr ? fresh : remember(ctx, layer, part, Columns::all_of(fresh), {});
}

Var Batch::remember(const Context& ctx, size_t layer, size_t part, const Columns& left,
                    const Columns& right) const {
  if (cache == nullptr) {
    return join_columns(ctx, left, right);
  }
  require(ctx.tape == nullptr, "gradients do not flow through a KV cache");
  const Tensor& rows = cache->rows(layer, part);
  if (cache->format() == KvFormat::fp8) {
    ctx.backend->pack_keys(join_columns(ctx, left, right).value, cache_rows, rows);
  } else {
    ctx.backend->join_strips(left.strip, right.strip, cache_rows, rows);
  }
  return {rows};
}

Var Batch::recall(const Context& ctx, size_t part, const Var& remembered,
                  const Tensor& selection) const {
  if (cache == nullptr || cache->format() != KvFormat::fp8) {
    return remembered;
  }
  ctx.backend->unpack_keys(remembered.value, layout, selection, cache->unpacked(part));
  return {cache->unpacked(part)};
}

Batch pack_batch(Backend& backend, std::span<const Segment> segments,
                 const std::vector<int32_t>& outputs, const KvCache* cache,
                 const BatchFrame& frame) {
  Batch batch{.cache = cache};
  KeyLayout& layout = batch.layout;
  layout.page_size = cache != nullptr ? cache->size().page_size : kUncachedPageSize;
  layout.max_keys = frame.max_keys;
  for (const Segment& segment : segments) {
    layout.max_keys = std::max(layout.max_keys, end_position(segment));
    layout.max_queries = std::max(layout.max_queries, std::ssize(segment.tokens));
  }
  const int64_t page_size = layout.page_size;
  const int64_t max_pages = std::max<int64_t>(ceil_div(layout.max_keys, page_size), 1);

  std::vector<Token> tokens;
  std::vector<int32_t> offsets{0};
  std::vector<int32_t> sequences;
  std::vector<int32_t> positions;
  std::vector<int32_t> rows;
  std::vector<int32_t> owners;
  std::vector<int32_t> first_rows(segments.size() * max_pages);
  for (int32_t sequence = 0; sequence < std::ssize(segments); ++sequence) {
    const Segment& segment = segments[sequence];
    const auto pages = std::span(first_rows).subspan(sequence * max_pages, max_pages);
    for (int64_t page = 0; page * page_size < end_position(segment); ++page) {
      pages[page] = static_cast<int32_t>(cache != nullptr ? segment.pages[page] * page_size
                                                          : offsets.back() + page * page_size);
    }
    for (int64_t position = segment.first_position; position < end_position(segment); ++position) {
      sequences.push_back(sequence);
      owners.push_back(segment.owner);
      positions.push_back(static_cast<int32_t>(position));
      rows.push_back(pages[position / page_size] + static_cast<int32_t>(position % page_size));
    }
    tokens.insert(tokens.end(), segment.tokens.begin(), segment.tokens.end());
    offsets.push_back(static_cast<int32_t>(tokens.size()));
  }

  Parcel parcel;
  parcel.add(batch.tokens, tokens);
  parcel.add(layout.offsets, offsets);
  parcel.add(layout.sequences, sequences);
  parcel.add(layout.positions, positions);
  parcel.add(layout.pages, first_rows);
  if (outputs.size() < tokens.size() || !std::ranges::is_sorted(outputs)) {
    parcel.add(batch.outputs, outputs);
  }
  if (cache != nullptr) {
    parcel.add(batch.cache_rows, rows);
    parcel.add(batch.owners, owners);
  }
  batch.memory = parcel.send(backend, frame.memory);
  layout.pages = layout.pages.with_cols(max_pages);
  batch.offsets = std::move(offsets);
  return batch;
}

}  // namespace nybble
