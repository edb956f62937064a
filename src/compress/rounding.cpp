#include "compress/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "compress/scale_search.h"
#include "core/error.h"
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

/// Rounds one row at a time. Each step is a loop over the whole row, for the compiler to vectorize.
class RowRounder {
 public:
  RowRounder(int64_t cols, Scales method)
      : method_(method), values_(cols), units_(cols), nearest_(cols) {}

  RoundingError round(const HostMatrix& matrix, int64_t row, float global_scale,
                      RoundedMatrix& rounded) {
    const int64_t cols = matrix.shape.cols;
    decode_rows(matrix, row, 1, values_.data());
    const int64_t blocks = cols / kNvfp4Block;
    const auto scales = std::span(rounded.block_scales).subspan(row * blocks, blocks);
    for (int64_t block = 0; block < blocks; ++block) {
      scales[block] = block_scale_for(&values_[block * kNvfp4Block], global_scale);
    }
    if (method_ == Scales::search) {
      search_block_scales(values_, global_scale, scales);
    }
    for (int64_t block = 0; block < blocks; ++block) {
      std::fill_n(&units_[block * kNvfp4Block], kNvfp4Block,
                  e4m3_to_float(scales[block]) * global_scale);
    }
    std::transform(values_.begin(), values_.end(), units_.begin(), nearest_.begin(),
                   [](float value, float unit) { return float_to_e2m1(value / unit); });
    const uint8_t* nearest = nearest_.data();
    uint8_t* codes = &rounded.codes[row * cols / 2];
    for (int64_t pair = 0; pair < cols / 2; ++pair) {
      codes[pair] = static_cast<uint8_t>(nearest[2 * pair] | nearest[2 * pair + 1] << 4);
    }
    return measure();
  }

 private:
  RoundingError measure() const {
    RoundingError sums;
    for (size_t col = 0; col < values_.size(); ++col) {
      const double weight = values_[col];
      const double error = e2m1_to_float(nearest_[col]) * units_[col] - weight;
      sums += {error * error, weight * weight};
    }
    return sums;
  }

  Scales method_;
  std::vector<float> values_;
  std::vector<float> units_;  ///< what a code of one stands for, by column
  std::vector<uint8_t> nearest_;
};

}  // namespace

Scales scales_named(std::string_view name) {
  require(name == "search" || name == "modelopt", "scales is '", name,
          "': choose search or modelopt");
  return name == "search" ? Scales::search : Scales::modelopt;
}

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

float global_scale_for(float largest, Scales scales) {
  const float scale = largest / (kE2m1Max * kE4m3Max) * (scales == Scales::search ? 2.0F : 1.0F);
  return scale > 0 ? scale : 1;  // a zero would make every block scale NaN
}

RoundedMatrix round_to_nvfp4(const HostMatrix& matrix, float global_scale, Scales scales,
                             ThreadPool& threads) {
  const Shape shape = matrix.shape;
  RoundedMatrix rounded = {.codes = std::vector<uint8_t>(shape.size() / 2),
                           .block_scales = std::vector<uint8_t>(shape.size() / kNvfp4Block)};
  std::vector<RoundingError> by_row(shape.rows);
  threads.for_each(shape.rows, rows_per_piece(matrix), [&](int64_t begin, int64_t end) {
    RowRounder rounder(shape.cols, scales);
    for (int64_t row = begin; row < end; ++row) {
      by_row[row] = rounder.round(matrix, row, global_scale, rounded);
    }
  });
  for (const RoundingError& error : by_row) {
    rounded.error += error;
  }
  return rounded;
}

}  // namespace nybble
