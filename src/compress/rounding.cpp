#include "compress/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/cpu/cpu.h"
#include "compress/vector/rounding_kernels.h"
#include "core/error.h"
#include "format/codecs.h"

namespace nybble {
namespace {

/// A matrix is shared among threads as one long row of blocks.
constexpr int64_t kPieceBlocks = 4096;
constexpr int64_t kPieceWeights = kPieceBlocks * kNvfp4Block;

const cpu::RoundingKernels& kernels_for(std::string_view instruction_set) {
  static const std::vector<std::string> usable = cpu_instruction_sets();
  const std::string_view name = instruction_set.empty() ? usable.front() : instruction_set;
  require(std::ranges::count(usable, name) > 0, "this processor has no instruction set '", name,
          "'");
#ifdef NYBBLE_X86
  if (name != "portable") {
    return name == "avx2" ? cpu::avx2::kRounding : cpu::avx512::kRounding;
  }
#endif
  return cpu::portable::kRounding;
}

/// The kernels read floats only.
HostMatrix as_floats(const HostMatrix& matrix) {
  if (matrix.encoding != Encoding::nvfp4) {
    return matrix;
  }
  const auto values = std::make_shared<const std::vector<float>>(decode_matrix(matrix));
  return {.shape = matrix.shape,
          .data = reinterpret_cast<const std::byte*>(values->data()),
          .owner = values};
}

const std::byte* weight_at(const HostMatrix& floats, int64_t index) {
  return floats.data + index * (floats.encoding == Encoding::f32 ? 4 : 2);
}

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
  const HostMatrix floats = as_floats(matrix);
  const cpu::RoundingKernels& kernels = kernels_for("");
  std::vector<uint32_t> by_piece(ceil_div(matrix.shape.size(), kPieceWeights) + 1);
  threads.for_each(matrix.shape.size(), kPieceWeights, [&](int64_t begin, int64_t end) {
    by_piece[begin / kPieceWeights] =
        kernels.largest_bits(floats.encoding, weight_at(floats, begin), end - begin);
  });
  const uint32_t bits = std::ranges::max(by_piece);
  if (floats.encoding == Encoding::f32) {
    return std::bit_cast<float>(bits);
  }
  return floats.encoding == Encoding::f16 ? f16_to_float(bits) : bf16_to_float(bits);
}

float global_scale_for(float largest, Scales scales) {
  const float scale = largest / kNvfp4Range * (scales == Scales::search ? 2.0F : 1.0F);
  // A zero would make every block scale NaN, and a subnormal's reciprocal can overflow.
  return largest > 0 ? std::max(scale, std::numeric_limits<float>::min()) : 1;
}

RoundedMatrix round_to_nvfp4(const HostMatrix& matrix, float global_scale, Scales scales,
                             ThreadPool& threads, const std::string& instruction_set) {
  require(matrix.shape.cols % kNvfp4Block == 0, "rows of ", matrix.shape.cols, " cannot be NVFP4");
  const HostMatrix floats = as_floats(matrix);
  const cpu::RoundingKernels& kernels = kernels_for(instruction_set);
  const int64_t blocks = matrix.shape.size() / kNvfp4Block;
  RoundedMatrix rounded = {.codes = std::vector<uint8_t>(matrix.shape.size() / 2),
                           .block_scales = std::vector<uint8_t>(blocks)};
  std::vector<cpu::SquaredSums> by_piece(ceil_div(blocks, kPieceBlocks));
  threads.for_each(blocks, kPieceBlocks, [&](int64_t begin, int64_t end) {
    by_piece[begin / kPieceBlocks] =
        kernels.round({.encoding = floats.encoding,
                       .weights = weight_at(floats, begin * kNvfp4Block),
                       .blocks = end - begin,
                       .global_scale = global_scale,
                       .searches = scales == Scales::search,
                       .codes = &rounded.codes[begin * kNvfp4Block / 2],
                       .block_scales = &rounded.block_scales[begin]});
  });
  const double unit = double{global_scale} * global_scale;
  for (const cpu::SquaredSums& sums : by_piece) {
    rounded.error += {sums.error * unit, sums.signal * unit};
  }
  return rounded;
}

RoundedSet round_together(std::span<const HostMatrix> matrices, Scales scales,
                          ThreadPool& threads) {
  float largest = 0;
  for (const HostMatrix& matrix : matrices) {
    largest = std::max(largest, largest_magnitude(matrix, threads));
  }
  RoundedSet rounded = {.global_scale = global_scale_for(largest, scales)};
  for (const HostMatrix& matrix : matrices) {
    rounded.matrices.push_back(round_to_nvfp4(matrix, rounded.global_scale, scales, threads));
  }
  return rounded;
}

}  // namespace nybble
