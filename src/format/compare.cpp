#include "format/compare.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "format/codecs.h"

namespace nybble {

bool is_rounded_copy(const HostMatrix& copy, const HostMatrix& original) {
  if (copy.shape != original.shape) {
    return false;
  }
  const auto close = [](float a, float b) { return std::abs(a - b) <= std::abs(b) / 128 + 1e-7F; };
  std::vector<float> copy_row(original.shape.cols);
  std::vector<float> original_row(original.shape.cols);
  for (int64_t row = 0; row < original.shape.rows; ++row) {
    decode_rows(copy, row, 1, copy_row.data());
    decode_rows(original, row, 1, original_row.data());
    if (!std::ranges::equal(copy_row, original_row, close)) {
      return false;
    }
  }
  return true;
}

}  // namespace nybble
