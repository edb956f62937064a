#include "backend/cpu/keys.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace nybble::cpu {

QueryBlock query_block(const KeyLayout& layout, const Tensor& selection, int64_t token,
                       int64_t most) {
  const int64_t sequence = layout.sequences.data<int32_t>()[token];
  const int64_t position = layout.positions.data<int32_t>()[token];
  const int64_t limit = std::min(most, layout.offsets.data<int32_t>()[sequence + 1] - token);
  const auto list = [&](int64_t query) {
    return selection.data<int32_t>() + (token + query) * selection.cols();
  };
  const auto sees_all = [&](int64_t query) {
    const int64_t own = position + query;
    return !selection || (own < selection.cols() && list(query)[own] == own);
  };

  int64_t queries = 0;
  while (queries < limit && sees_all(queries)) {
    ++queries;
  }
  if (queries > 0) {
    return {sequence, token, queries, position + queries, nullptr};
  }
  const int32_t* selected = list(0);
  const int32_t* end = std::partition_point(selected, selected + selection.cols(),
                                            [](int32_t key) { return key >= 0; });
  return {sequence, token, 1, end - selected, selected};
}

KeyChunk::KeyChunk(const Kernels& kernels, const KeyLayout& layout, const QueryBlock& block,
                   int64_t first)
    : kernels_(&kernels), size_(std::min(kChunk, block.keys - first)) {
  const int32_t* pages = layout.pages.data<int32_t>() + block.sequence * layout.pages.cols();
  const int shift = std::countr_zero(static_cast<uint64_t>(layout.page_size));
  for (int64_t i = 0; i < size_; ++i) {
    const int64_t position = block.selected == nullptr ? first + i : block.selected[first + i];
    rows_[i] = pages[position >> shift] + static_cast<int32_t>(position & (layout.page_size - 1));
  }
}

int64_t KeyChunk::run_from(int64_t key) const {
  int64_t end = key + 1;
  while (end < size_ && rows_[end] == rows_[end - 1] + 1) {
    ++end;
  }
  return end - key;
}

void KeyChunk::score(const float* x, Extent extent, const Tensor& source, int64_t col,
                     float* scores, int64_t stride) const {
  thread_local Scratch gathered;
  thread_local Scratch transposed;
  const ProductKernels& products = *kernels_->products;
  const int64_t dim = extent.cols;
  const int64_t element = size_of(source.dtype());
  float* b = transposed.get(round_up(dim, 32) * products.panel);

  for (int64_t key = 0; key < size_; key += products.panel) {
    Matrix keys = {.encoding = source.dtype() == DType::f32 ? Encoding::f32 : Encoding::bf16,
                   .data = address(source, rows_[key], col),
                   .stride = source.cols() * element,
                   .rows = std::min(products.panel, size_ - key),
                   .cols = dim};
    const int64_t count = keys.rows;
    if (run_from(key) < products.panel) {
      // A whole panel decodes fastest, so a short one repeats its last key.
      auto* copy = gathered.get<std::byte>(products.panel * dim * element);
      keys.data = copy;
      keys.stride = dim * element;
      keys.rows = products.panel;
      for (int64_t i = 0; i < products.panel; ++i) {
        const int64_t row = rows_[key + std::min(i, count - 1)];
        std::memcpy(copy + i * keys.stride, address(source, row, col), keys.stride);
      }
    }
    products.decode_panel(keys, b);
    products.multiply({.a = x,
                       .a_row = dim,
                       .a_step = 1,
                       .b = b,
                       .b_step = products.panel,
                       .c = scores + key,
                       .c_row = stride,
                       .rows = extent.rows,
                       .cols = count,
                       .depth = dim,
                       .resume = false});
  }
}

void KeyChunk::widen(const Tensor& source, int64_t col, int64_t dim, float* out) const {
  for (int64_t key = 0, run = 0; key < size_; key += run) {
    run = run_from(key);
    kernels_->rows->convert({run, dim}, window(source, rows_[key], col),
                            window(out + key * dim, dim));
  }
}

void KeyChunk::add_to(float* x, int64_t dim, const Tensor& target, int64_t col) const {
  for (int64_t key = 0, run = 0; key < size_; key += run) {
    run = run_from(key);
    const Rows sums = window(target, rows_[key], col);
    kernels_->rows->scale_add({run, dim}, 1, window(x + key * dim, dim), sums, sums);
  }
}

}  // namespace nybble::cpu
