#include "compress/feedback.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backend/cpu/cpu.h"
#include "core/error.h"
#include "format/codecs.h"

namespace nybble {
namespace {

const FeedbackKernels* kernels_for([[maybe_unused]] const std::string& instruction_set) {
#ifdef NYBBLE_X86
  if (instruction_set != "portable") {
    return instruction_set == "avx2" ? &cpu::avx2::kFeedbackKernels
                                     : &cpu::avx512::kFeedbackKernels;
  }
#endif
  return &cpu::portable::kFeedbackKernels;
}

int64_t place_in_panels(int64_t row, int64_t column) {
  return panel_offset(row / kPanel) + column * kPanel + row % kPanel;
}

/// Columns with large inputs go first, while many are left to make up for their errors.
std::vector<int32_t> rounding_order(std::span<const float> moments, int64_t width) {
  const auto energy = [&](int64_t column) { return moments[column * (width + 1)]; };
  std::vector<float> by_block(width / kNvfp4Block);
  for (int64_t column = 0; column < width; ++column) {
    by_block[column / kNvfp4Block] += energy(column);
  }
  std::vector<int32_t> columns(width);
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::sort(columns, {}, [&](int32_t column) {
    return std::tuple(-by_block[column / kNvfp4Block], column / kNvfp4Block, -energy(column),
                      column);
  });
  return columns;
}

/// The lower triangle in panels, last column first, with the diagonal times `boost`.
void gather_reversed(std::span<const float> moments, std::span<const int32_t> columns, float boost,
                     std::vector<float>& panels) {
  const int64_t width = std::ssize(columns);
  for (int64_t row = 0; row < width; ++row) {
    const float* source = &moments[columns[width - 1 - row] * width];
    float* target = &panels[place_in_panels(row, 0)];
    for (int64_t column = 0; column <= row; ++column) {
      target[column * kPanel] = source[columns[width - 1 - column]];
    }
    target[row * kPanel] *= boost;
  }
}

/// A task's rows, and its working memory.
class RowGroup {
 public:
  RowGroup(const HostMatrix& matrix, float global_scale, int64_t first, int64_t count)
      : first_(first),
        count_(count),
        cols_(matrix.shape.cols),
        global_scale_(global_scale),
        weights_(kFeedbackRows * stride()) {
    for (int64_t row = 0; row < count; ++row) {
      decode_rows(matrix, first + row, 1, &weights_[row * stride()]);
    }
  }

  RoundingError round(const FeedbackKernels& kernels, const SpanFactor& span, int64_t begin,
                      RoundedMatrix& result) {
    const int64_t width = std::ssize(span.columns);
    const int64_t blocks = width / kNvfp4Block;
    values_.resize(width * kFeedbackRows);
    rounded_.resize(3 * blocks * kFeedbackRows);
    for (int64_t column = 0; column < width; ++column) {
      const float* source = &weights_[begin + span.columns[column]];
      for (int64_t row = 0; row < kFeedbackRows; ++row) {
        values_[column * kFeedbackRows + row] = source[row * stride()] / global_scale_;
      }
    }
    const double signal = sum_of_squares();
    kernels.round({.blocks = blocks,
                   .feedback = span.feedback.data(),
                   .costs = span.costs.data(),
                   .columns = span.columns.data(),
                   .values = values_.data(),
                   .rounded = rounded_.data()});
    for (int64_t block = 0; block < blocks; ++block) {
      store(block, (begin + span.columns[block * kNvfp4Block]) / kNvfp4Block, result);
    }
    return {sum_of_squares(), signal};
  }

 private:
  /// Padded, so that a column's weights do not compete for one set of the cache.
  int64_t stride() const { return cols_ + kNvfp4Block; }

  void store(int64_t block, int64_t place, RoundedMatrix& result) const {
    for (int64_t row = 0; row < count_; ++row) {
      const uint32_t* words = &rounded_[3 * block * kFeedbackRows + row];
      const int64_t index = (first_ + row) * (cols_ / kNvfp4Block) + place;
      const uint64_t codes = words[0] | uint64_t{words[kFeedbackRows]} << 32;
      std::memcpy(&result.codes[index * sizeof(codes)], &codes, sizeof(codes));
      result.block_scales[index] = static_cast<uint8_t>(words[2 * kFeedbackRows]);
    }
  }

  double sum_of_squares() const {
    float by_row[kFeedbackRows] = {};
    for (size_t first = 0; first < values_.size(); first += kFeedbackRows) {
      for (int64_t row = 0; row < kFeedbackRows; ++row) {
        by_row[row] += values_[first + row] * values_[first + row];
      }
    }
    return std::accumulate(by_row, by_row + count_, 0.0) * global_scale_ * global_scale_;
  }

  int64_t first_;
  int64_t count_;
  int64_t cols_;
  float global_scale_;
  std::vector<float> weights_;  ///< rows past the matrix's end are zeros
  std::vector<float> values_;
  std::vector<uint32_t> rounded_;
};

}  // namespace

FeedbackRounder::FeedbackRounder(const std::string& instruction_set) {
  const std::vector<std::string> usable = cpu_instruction_sets();
  require(instruction_set.empty() || std::ranges::count(usable, instruction_set) > 0,
          "this CPU does not run the instruction set '", instruction_set, "'");
  kernels_ = kernels_for(instruction_set.empty() ? usable.front() : instruction_set);
}

SpanFactor FeedbackRounder::factor(std::span<const float> moments, int64_t width) const {
  const int64_t panels = width / kPanel;
  SpanFactor span = {.columns = rounding_order(moments, width),
                     .feedback = std::vector<float>(panel_offset(panels)),
                     .costs = std::vector<float>(width)};
  // With the columns reversed, a Cholesky factor relates each one to those rounded before it.
  std::vector<float> lower(span.feedback.size());
  for (float boost = 0;; boost = std::max(10 * boost, 1e-3F)) {
    require(boost < 1e3F, "a layer's input moments are not positive definite");
    gather_reversed(moments, span.columns, 1 + boost, lower);
    if (kernels_->factor(lower.data(), panels)) {
      break;
    }
  }
  for (int64_t j = 0; j < width; ++j) {
    const int64_t column = width - 1 - j;
    const float pivot = lower[place_in_panels(column, column)];
    span.costs[j] = pivot * pivot;
    float* row = &span.feedback[place_in_panels(j, 0)];
    for (int64_t i = 0; i < j; ++i) {
      row[i * kPanel] = lower[place_in_panels(width - 1 - i, column)] / pivot;
    }
  }
  return span;
}

RoundedMatrix FeedbackRounder::round(const HostMatrix& matrix, float global_scale,
                                     std::span<const SpanFactor> spans, ThreadPool& threads) const {
  const Shape shape = matrix.shape;
  int64_t covered = 0;
  for (const SpanFactor& span : spans) {
    covered += std::ssize(span.columns);
  }
  require(covered == shape.cols, "spans of ", covered, " columns do not cover a matrix of ", shape);

  RoundedMatrix result = {.codes = std::vector<uint8_t>(shape.size() / 2),
                          .block_scales = std::vector<uint8_t>(shape.size() / kNvfp4Block)};
  std::vector<RoundingError> by_group(ceil_div(shape.rows, kFeedbackRows));
  threads.for_each(shape.rows, kFeedbackRows, [&](int64_t first, int64_t end) {
    RowGroup group(matrix, global_scale, first, end - first);
    int64_t begin = 0;
    for (const SpanFactor& span : spans) {
      by_group[first / kFeedbackRows] += group.round(*kernels_, span, begin, result);
      begin += std::ssize(span.columns);
    }
  });
  for (const RoundingError& error : by_group) {
    result.error += error;
  }
  return result;
}

}  // namespace nybble
