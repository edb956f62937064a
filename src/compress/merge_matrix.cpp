#include "compress/merge_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "compress/rounding.h"
#include "core/error.h"
#include "core/random.h"
#include "format/codecs.h"

namespace nybble {
namespace {

constexpr int64_t kBandWeights = int64_t{1} << 22;
constexpr int64_t kPieceWeights = int64_t{1} << 16;

/// Half a step above each format's largest value: up to there, clipping is only rounding.
constexpr float kE2m1Reach = 7;
constexpr float kE4m3Reach = 464;

int doublings_to_reach(float wanted, float reach) {
  return reach > 0 && wanted > reach ? static_cast<int>(std::ceil(std::log2(wanted / reach))) : 0;
}

float largest_merged(const MergedRow& row, int64_t begin, int64_t end) {
  float largest = 0;
  for (int64_t col = begin; col < end; ++col) {
    largest = std::max(largest, std::abs(row.base[col] + row.update[col]));
  }
  return largest;
}

std::vector<float> merged_values(const MergedRow& row) {
  std::vector<float> values(row.base.size());
  std::ranges::transform(row.base, row.update, values.begin(), std::plus());
  return values;
}

float block_error(std::span<const float> values, float unit) {
  float sum = 0;
  for (const float value : values) {
    const float error = value - (unit > 0 ? e2m1_to_float(float_to_e2m1(value / unit)) * unit : 0);
    sum += error * error;
  }
  return sum;
}

/// Replaces each of a row's `scales` if the quantizer's search finds a better one, and sets the
/// row's units.
void choose_block_scales(MergedRow& row, float global_scale, std::span<uint8_t> scales) {
  const std::vector<float> values = merged_values(row);
  const HostMatrix matrix{.encoding = Encoding::f32,
                          .shape = {1, std::ssize(values)},
                          .data = reinterpret_cast<const std::byte*>(values.data())};
  ThreadPool this_thread(1);
  const std::vector<uint8_t> searched =
      round_to_nvfp4(matrix, global_scale, Scales::search, this_thread).block_scales;
  const auto unit = [&](uint8_t scale) { return e4m3_to_float(scale) * global_scale; };
  for (size_t block = 0; block < scales.size(); ++block) {
    const auto own = std::span(values).subspan(block * kNvfp4Block, kNvfp4Block);
    if (searched[block] != scales[block] &&
        block_error(own, unit(searched[block])) < block_error(own, unit(scales[block]))) {
      scales[block] = searched[block];
    }
    std::fill_n(&row.units[block * kNvfp4Block], kNvfp4Block, unit(scales[block]));
  }
}

void spread_scales(const Fp8Matrix& matrix, std::span<const float> scales, int64_t index,
                   std::span<float> units) {
  const int64_t blocks = ceil_div(matrix.shape.cols, matrix.block.cols);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t begin = block * matrix.block.cols;
    std::fill_n(&units[begin], std::min(matrix.block.cols, matrix.shape.cols - begin),
                scales[index / matrix.block.rows * blocks + block]);
  }
}

void decode_fp8_row(const Fp8Matrix& matrix, int64_t index, std::span<float> values) {
  spread_scales(matrix, matrix.scales, index, values);
  for (int64_t col = 0; col < matrix.shape.cols; ++col) {
    values[col] *= e4m3_to_float(matrix.codes[index * matrix.shape.cols + col]);
  }
}

}  // namespace

void write_floats_as(const TensorHeader& like, const std::vector<float>& values,
                     const ByteSink& sink) {
  if (like.float_encoding() == Encoding::f32) {
    sink(values.data(), like.bytes());
    return;
  }
  MergedRow row(std::ssize(values));
  row.base = values;
  row.round(like.float_encoding() == Encoding::f16 ? Grid::f16 : Grid::bf16, MergeRounding::nearest,
            0);
  sink(row.codes.data(), like.bytes());
}

MatrixMerger::MatrixMerger(LoraEntry entry, LoraValues factors, MergeRounding rounding,
                           ThreadPool& threads)
    : entry_(std::move(entry)),
      factors_(std::move(factors)),
      rounding_(rounding),
      threads_(&threads) {}

Survival MatrixMerger::write_floats(const HostMatrix& base, Encoding encoding,
                                    const ByteSink& sink) const {
  const int64_t row_bytes = base.shape.cols * (encoding == Encoding::f32 ? 4 : 2);
  const auto write = [&](int64_t index, MergedRow& row, std::byte* bytes) {
    decode_rows(base, index, 1, row.base.data());
    if (encoding == Encoding::f32) {
      const std::vector<float> values = merged_values(row);
      std::memcpy(bytes, values.data(), row_bytes);
      return row.measure(values);
    }
    const Survival sums = round(row, index, encoding == Encoding::f16 ? Grid::f16 : Grid::bf16);
    std::memcpy(bytes, row.codes.data(), row_bytes);
    return sums;
  };
  return write_rows(row_bytes, write, sink);
}

int MatrixMerger::doublings_needed(const HostMatrix& base) const {
  std::vector<float> largest(base.shape.rows);
  for_rows(0, base.shape.rows, [&](int64_t index, MergedRow& row) {
    decode_rows(base, index, 1, row.base.data());
    largest[index] = largest_merged(row, 0, base.shape.cols);
  });
  const float wanted = std::ranges::max(largest);
  require(std::isfinite(wanted), "the merged weights of ", entry_.module, " are not finite");
  return doublings_to_reach(wanted, kE2m1Reach * kE4m3Max * base.global_scale);
}

Survival MatrixMerger::write_nvfp4(const HostMatrix& base, float global_scale,
                                   const ByteSink& sink) const {
  const int64_t blocks = base.shape.cols / kNvfp4Block;
  const float shrink = base.global_scale / global_scale;
  std::vector<uint8_t> scales(base.scale_bytes());
  const auto write = [&](int64_t index, MergedRow& row, std::byte* bytes) {
    decode_rows(base, index, 1, row.base.data());
    const auto own = std::span(scales).subspan(index * blocks, blocks);
    std::ranges::transform(std::span(base.block_scales + index * blocks, blocks), own.begin(),
                           [&](uint8_t old) { return float_to_e4m3(e4m3_to_float(old) * shrink); });
    choose_block_scales(row, global_scale, own);
    const Survival sums = round(row, index, Grid::e2m1);
    for (int64_t pair = 0; pair < base.shape.cols / 2; ++pair) {
      bytes[pair] = static_cast<std::byte>(row.codes[2 * pair] | row.codes[2 * pair + 1] << 4);
    }
    return sums;
  };
  const Survival sums = write_rows(base.shape.cols / 2, write, sink);
  sink(scales.data(), std::ssize(scales));
  return sums;
}

Survival MatrixMerger::write_fp8(Fp8Matrix& base, const ByteSink& sink) const {
  std::vector<float> scales = fitting_scales(base);
  const auto write = [&](int64_t index, MergedRow& row, std::byte* bytes) {
    decode_fp8_row(base, index, row.base);
    spread_scales(base, scales, index, row.units);
    const Survival sums = round(row, index, Grid::e4m3);
    std::ranges::transform(row.codes, bytes,
                           [](uint16_t code) { return static_cast<std::byte>(code); });
    return sums;
  };
  const Survival sums = write_rows(base.shape.cols, write, sink);
  base.scales = std::move(scales);
  return sums;
}

std::vector<float> MatrixMerger::fitting_scales(const Fp8Matrix& base) const {
  const auto [rows, cols] = base.shape;
  const int64_t blocks = ceil_div(cols, base.block.cols);
  std::vector<float> largest(rows * blocks);
  for_rows(0, rows, [&](int64_t index, MergedRow& row) {
    decode_fp8_row(base, index, row.base);
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t begin = block * base.block.cols;
      largest[index * blocks + block] =
          largest_merged(row, begin, std::min(begin + base.block.cols, cols));
    }
  });
  std::vector<float> scales = base.scales;
  for (int64_t place = 0; place < std::ssize(largest); ++place) {
    require(std::isfinite(largest[place]), "the merged weights of ", entry_.module,
            " are not finite");
    float& scale = scales[place / blocks / base.block.rows * blocks + place % blocks];
    scale = std::ldexp(scale, doublings_to_reach(largest[place], kE4m3Reach * scale));
  }
  return scales;
}

void MatrixMerger::fill_update(int64_t index, std::span<float> update) const {
  std::ranges::fill(update, 0.0F);
  for (int64_t k = 0; k < entry_.rank; ++k) {
    const float factor = entry_.scale * factors_.b[index * entry_.rank + k];
    const float* direction = &factors_.a[k * entry_.shape.cols];
    for (size_t col = 0; col < update.size(); ++col) {
      update[col] += factor * direction[col];
    }
  }
}

void MatrixMerger::for_rows(int64_t begin, int64_t count,
                            const std::function<void(int64_t index, MergedRow& row)>& visit) const {
  const int64_t cols = entry_.shape.cols;
  threads_->for_each(count, ceil_div(kPieceWeights, cols), [&](int64_t first, int64_t last) {
    MergedRow row(cols);
    for (int64_t index = begin + first; index < begin + last; ++index) {
      fill_update(index, row.update);
      visit(index, row);
    }
  });
}

Survival MatrixMerger::write_rows(int64_t row_bytes, const RowWriter& write,
                                  const ByteSink& sink) const {
  const int64_t rows = entry_.shape.rows;
  const int64_t band = std::min(rows, ceil_div(kBandWeights, entry_.shape.cols));
  std::vector<std::byte> bytes(band * row_bytes);
  std::vector<Survival> by_row(band);
  Survival sums;
  for (int64_t begin = 0; begin < rows; begin += band) {
    const int64_t count = std::min(band, rows - begin);
    for_rows(begin, count, [&](int64_t index, MergedRow& row) {
      by_row[index - begin] = write(index, row, &bytes[(index - begin) * row_bytes]);
    });
    for (const Survival& row : std::span(by_row).first(count)) {
      sums += row;
    }
    require(std::isfinite(sums.change), "the merged weights of ", entry_.module, " are not finite");
    sink(bytes.data(), count * row_bytes);
  }
  return sums;
}

Survival MatrixMerger::round(MergedRow& row, int64_t index, Grid grid) const {
  return row.round(grid, rounding_, random_uniform(named_seed(0, entry_.module), index));
}

}  // namespace nybble
