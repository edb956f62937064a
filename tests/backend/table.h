#pragma once

#include <cstdint>
#include <vector>

namespace nybble::kernel_test {

using Indices = std::vector<int32_t>;

/// A host matrix of doubles, which hold every f32, bf16 and i32 exactly.
struct Table {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values;

  Table() = default;
  Table(int64_t height, int64_t width, double fill = 0)
      : rows(height), cols(width), values(height * width, fill) {}

  template <typename T>
  static Table row(const std::vector<T>& values) {
    Table table(1, std::ssize(values));
    table.values.assign(values.begin(), values.end());
    return table;
  }

  double& operator()(int64_t row, int64_t col) { return values[row * cols + col]; }
  const double& operator()(int64_t row, int64_t col) const { return values[row * cols + col]; }
  int64_t index(int64_t row, int64_t col) const { return static_cast<int64_t>((*this)(row, col)); }

  Table pick(const Indices& picked) const {
    Table table(std::ssize(picked), cols);
    for (int64_t row = 0; row < table.rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) {
        table(row, col) = (*this)(picked[row], col);
      }
    }
    return table;
  }
};

/// begin, begin + 1, and so on.
inline Indices consecutive(int64_t begin, int64_t count) {
  Indices indices(count);
  for (int32_t& index : indices) {
    index = static_cast<int32_t>(begin++);
  }
  return indices;
}

}  // namespace nybble::kernel_test
