#include "compress/rounding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "format/codecs.h"

namespace nybble {
namespace {

int64_t rows_per_piece(const HostMatrix& matrix) {
  return ceil_div(int64_t{1} << 16, matrix.shape.cols);
}

/// Compares bit patterns, which order magnitudes as floats do and put NaN above them all.
float largest_of(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & 0x7FFFFFFF);
  }
  return std::bit_cast<float>(largest);
}

uint8_t block_scale_for(const float* block, float global_scale) {
  const float scale = largest_of(block, kNvfp4Block) / (kE2m1Max * global_scale);
  return float_to_e4m3(scale == 0 ? 1 : std::max(scale, kE4m3Least));
}

/// Packs the block's nearest multiples of `unit` into `codes`.
RoundingError round_block(const float* block, float unit, uint8_t* codes) {
  std::array<uint8_t, kNvfp4Block> nearest{};
  for (int64_t i = 0; i < kNvfp4Block; ++i) {
    nearest[i] = float_to_e2m1(block[i] / unit);
  }
  for (int64_t i = 0; i < kNvfp4Block / 2; ++i) {
    codes[i] = static_cast<uint8_t>(nearest[2 * i] | nearest[2 * i + 1] << 4);
  }
  RoundingError sums;
  for (int64_t i = 0; i < kNvfp4Block; ++i) {
    const double weight = block[i];
    const double error = e2m1_to_float(nearest[i]) * unit - weight;
    sums.error += error * error;
    sums.signal += weight * weight;
  }
  return sums;
}

}  // namespace

RoundingError& RoundingError::operator+=(const RoundingError& other) {
  error += other.error;
  signal += other.signal;
  return *this;
}

double RoundingError::relative() const {
  return signal > 0 ? std::sqrt(error / signal) : 0;
}

float largest_magnitude(const HostMatrix& matrix, ThreadPool& threads) {
  const int64_t rows = matrix.shape.rows;
  std::vector<float> by_row(rows);
  threads.for_each(rows, rows_per_piece(matrix), [&](int64_t begin, int64_t end) {
    std::vector<float> values(matrix.shape.cols);
    for (int64_t row = begin; row < end; ++row) {
      decode_rows(matrix, row, 1, values.data());
      by_row[row] = largest_of(values.data(), std::ssize(values));
    }
  });
  return largest_of(by_row.data(), rows);
}

float global_scale_for(float largest) {
  const float scale = largest / (kE2m1Max * kE4m3Max);
  return scale > 0 ? scale : 1;  // a zero would make every block scale NaN
}

RoundedMatrix round_to_nvfp4(const HostMatrix& matrix, float global_scale, ThreadPool& threads) {
  const Shape shape = matrix.shape;
  RoundedMatrix rounded = {.codes = std::vector<uint8_t>(shape.size() / 2),
                           .block_scales = std::vector<uint8_t>(shape.size() / kNvfp4Block)};
  std::vector<RoundingError> by_row(shape.rows);
  threads.for_each(shape.rows, rows_per_piece(matrix), [&](int64_t begin, int64_t end) {
    std::vector<float> values(shape.cols);
    for (int64_t row = begin; row < end; ++row) {
      decode_rows(matrix, row, 1, values.data());
      RoundingError error;
      for (int64_t col = 0; col < shape.cols; col += kNvfp4Block) {
        const int64_t place = row * shape.cols + col;
        const uint8_t scale = block_scale_for(&values[col], global_scale);
        rounded.block_scales[place / kNvfp4Block] = scale;
        error += round_block(&values[col], e4m3_to_float(scale) * global_scale,
                             &rounded.codes[place / 2]);
      }
      by_row[row] = error;
    }
  });
  for (const RoundingError& error : by_row) {
    rounded.error += error;
  }
  return rounded;
}

}  // namespace nybble
