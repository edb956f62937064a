#pragma once

#include <vector>

#include "backend/link.h"
#include "nn/weight_layout.h"
#include "nn/weight_source.h"

namespace nybble {

/// The matrices of one table entry that may leave the device, as the device would keep them.
struct StackForm {
  const BlockSpec* block = nullptr;
  const TensorSpec* spec = nullptr;
  Shape shape;
  std::vector<Encoding> encodings;
  int64_t row_bytes = 0;  ///< of its largest matrix
  bool cached = false;    ///< it counts among its block's `experts`, not its `dense` bytes

  int64_t count() const { return std::ssize(encodings); }
  /// In a buffer, where each stack starts on a fresh line.
  int64_t bytes() const { return ceil_div(count() * row_bytes, 128) * 128; }
};

/// What a model's weights take on a device. It reads no weight, and points into the table.
struct WeightSurvey {
  WeightSurvey(const Link& link, const TensorTable& table, const WeightSource& source);

  std::vector<std::vector<StackForm>> stacks;  ///< by block
  /// Those of one expert's matrices, in the layers whose experts are smallest. Any other layer's do
  /// not fit the cache's places, and count as dense.
  std::vector<int64_t> expert_rows;
  WeightSizes sizes;
};

}  // namespace nybble
