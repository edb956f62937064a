#pragma once

#include <cuda.h>

#include <cstdint>

namespace nybble::cuda::hopper {

/// Row-major bf16 matrices. The start and both strides are multiples of 16 bytes.
struct MatrixArray {
  const void* start = nullptr;
  int64_t cols = 0;
  int64_t rows = 0;
  int64_t matrices = 1;
  int64_t row_stride = 0;  ///< in elements
  int64_t matrix_stride = 0;
};

/// For copy_box at (col, row, matrix): `box_rows` rows of 64 columns, laid out as a SharedOperand,
/// with zeros beyond the matrix.
CUtensorMap map_boxes(const MatrixArray& array, int box_rows);

}  // namespace nybble::cuda::hopper
