#include "nn/parcel.h"

#include <algorithm>

namespace nybble {
namespace {

/// Rows are aligned as the arena aligns tensors.
constexpr int64_t kAlignedWords = 16;

}  // namespace

void Parcel::add(Tensor& row, std::span<const int32_t> values) {
  add(row, DType::i32, std::as_bytes(values));
}

void Parcel::add(Tensor& row, std::span<const float> values) {
  add(row, DType::f32, std::as_bytes(values));
}

void Parcel::add(Tensor& row, DType dtype, std::span<const std::byte> bytes) {
  const Item item{&row, dtype, std::ssize(words_), std::ssize(bytes) / size_of(dtype)};
  words_.resize(item.begin + ceil_div(item.count, kAlignedWords) * kAlignedWords);
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(words_).subspan(item.begin)).begin());
  items_.push_back(item);
}

Tensor Parcel::send(Backend& backend, Tensor memory) const {
  const Shape shape{std::ssize(words_), 1};
  if (!memory) {
    memory = backend.empty(DType::i32, shape);
  }
  require(memory.shape() == shape, "a parcel of ", shape, " does not fit ", memory.shape());
  backend.write(words_.data(), memory);
  for (const Item& item : items_) {
    const Tensor column = memory.row_range(item.begin, item.count).with_dtype(item.dtype);
    *item.row = item.count > 0 ? column.with_cols(item.count) : column;
  }
  return memory;
}

}  // namespace nybble
