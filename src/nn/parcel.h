#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace nybble {

/// Rows of i32 and f32 values that go to the device in one copy, since a copy's cost is mostly
/// that of starting it.
class Parcel {
 public:
  /// `row` is set by `send`, and must stay where it is until then.
  void add(Tensor& row, std::span<const int32_t> values);
  void add(Tensor& row, std::span<const float> values);

  /// Returns the memory that the rows lie in. That may be given again for rows of the same lengths,
  /// which then get the same addresses.
  Tensor send(Backend& backend, Tensor memory = {}) const;

 private:
  struct Item {
    Tensor* row = nullptr;
    DType dtype = DType::i32;
    int64_t begin = 0;
    int64_t count = 0;
  };

  void add(Tensor& row, DType dtype, std::span<const std::byte> bytes);

  std::vector<Item> items_;
  std::vector<int32_t> words_;
};

}  // namespace nybble
