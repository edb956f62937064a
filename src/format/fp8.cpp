#include "format/fp8.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/dtype.h"
#include "format/codecs.h"
#include "format/settings.h"

namespace nybble {
namespace {

constexpr Shape kUsualBlock = {128, 128};
constexpr int kE8m0Bias = 127;

/// Works through one band of blocks at a time, with a table of each block's 256 values.
template <typename Element, Element (*Narrow)(float)>
std::shared_ptr<const void> widen(const StoredMatrix& stored, const Region& region,
                                  ThreadPool* threads) {
  const std::vector<float> scales = read_fp8_scales(*stored.block_scales);
  const Shape block = stored.fp8_block;
  const int64_t cols = stored.weight->shape[1];
  const int64_t end_row = region.first_row + region.shape.rows;
  const int64_t end_col = region.first_col + region.shape.cols;
  const int64_t top = region.first_row / block.rows;
  const int64_t left = region.first_col / block.cols;
  const int64_t across = ceil_div(end_col, block.cols) - left;
  const auto* codes = reinterpret_cast<const uint8_t*>(stored.weight->data);
  const std::shared_ptr<Element[]> values(new Element[region.shape.size()]);
  const auto fill = [&](int64_t first_band, int64_t end_band) {
    std::vector<std::array<Element, 256>> tables(across);
    for (int64_t band = top + first_band; band < top + end_band; ++band) {
      for (int64_t index = 0; index < across; ++index) {
        const float scale = scales[band * ceil_div(cols, block.cols) + left + index];
        for (int code = 0; code < 256; ++code) {
          tables[index][code] = Narrow(e4m3_to_float(code) * scale);
        }
      }
      const int64_t band_end = std::min(end_row, (band + 1) * block.rows);
      for (int64_t row = std::max(region.first_row, band * block.rows); row < band_end; ++row) {
        Element* next = values.get() + (row - region.first_row) * region.shape.cols;
        for (int64_t index = 0; index < across; ++index) {
          const int64_t begin = std::max(region.first_col, (left + index) * block.cols);
          const int64_t end = std::min(end_col, (left + index + 1) * block.cols);
          const std::array<Element, 256>& table = tables[index];
          next = std::transform(codes + row * cols + begin, codes + row * cols + end, next,
                                [&](uint8_t code) { return table[code]; });
        }
      }
    }
  };
  const int64_t bands = ceil_div(end_row, block.rows) - top;
  if (threads != nullptr) {
    threads->for_each(bands, ceil_div(kUsualBlock.rows, block.rows), fill);
  } else {
    fill(0, bands);
  }
  return values;
}

constexpr float unchanged(float value) {
  return value;
}

}  // namespace

std::vector<float> read_fp8_scales(const StoredTensor& tensor) {
  std::vector<float> scales;
  if (tensor.dtype == "F8_E8M0") {
    for (int64_t i = 0; i < tensor.size(); ++i) {
      scales.push_back(std::ldexp(1.0F, std::to_integer<int>(tensor.data[i]) - kE8m0Bias));
    }
  } else {
    scales = tensor.floats();
  }
  for (const float scale : scales) {
    require(std::isfinite(scale) && scale >= 0, tensor.file->path().string(), ": ", tensor.name,
            " holds ", scale, ", which is not a valid scale");
  }
  return scales;
}

std::vector<uint8_t> e8m0_codes(const std::vector<float>& scales) {
  std::vector<uint8_t> codes;
  for (const float scale : scales) {
    require(std::isfinite(scale) && scale > 0, scale, " is beyond the range of E8M0 scales");
    codes.push_back(static_cast<uint8_t>(std::ilogb(scale) + kE8m0Bias));
  }
  return codes;
}

Shape configured_fp8_block(const std::filesystem::path& folder) {
  if (!is_present(folder / "config.json")) {
    return kUsualBlock;
  }
  const Settings settings = Settings(folder / "config.json").object("quantization_config");
  const auto read = [](const Settings& place, const std::string& key) {
    const std::vector<int64_t> size = place.integers(key);
    place.check(size.size() == 2 && size[0] > 0 && size[1] > 0, key,
                "expected two positive numbers");
    return Shape{size[0], size[1]};
  };
  if (settings.has("weight_block_size")) {
    return read(settings, "weight_block_size");
  }
  const Settings groups = settings.object("config_groups");
  for (const std::string& name : groups.keys()) {
    const Settings weights = groups.object(name).object("weights");
    if (weights.has("block_structure")) {
      return read(weights, "block_structure");
    }
  }
  return kUsualBlock;
}

Shape fp8_block_of(const StoredTensor& weight, const StoredTensor& scales, Shape configured) {
  const int64_t rows = weight.shape[0];
  const int64_t cols = weight.shape[1];
  const TensorHeader blocks = {
      .dtype = "F32", .shape = {ceil_div(rows, configured.rows), ceil_div(cols, configured.cols)}};
  const bool readable = scales.float_encoding() || scales.dtype == "F8_E8M0";
  const std::vector<int64_t> as_modelopt = {blocks.shape[0], 1, blocks.shape[1], 1};
  if (readable && (scales.shape == blocks.shape || scales.shape == as_modelopt)) {
    return configured;
  }
  // `weight_scale_inv` is always by blocks, where a file says that there are blocks.
  if (readable && scales.size() == 1 &&
      (scales.shape.size() < 2 || scales.name.ends_with(".weight_scale"))) {
    return {rows, cols};
  }
  if (readable && scales.size() == rows && scales.shape.front() == rows) {
    return {1, cols};
  }
  fail(scales.file->path().string(), ": ", scales.name, " is ", scales.description(),
       ", but FP8 blocks of ", configured.rows, " by ", configured.cols, " imply ",
       blocks.description());
}

HostMatrix widen_fp8(const StoredMatrix& stored, const Region& region, ThreadPool* threads) {
  const std::shared_ptr<const void> values =
      stored.encoding == Encoding::f32 ? widen<float, unchanged>(stored, region, threads)
                                       : widen<uint16_t, float_to_bf16>(stored, region, threads);
  stored.weight->release();
  return {.encoding = stored.encoding,
          .shape = region.shape,
          .data = static_cast<const std::byte*>(values.get()),
          .owner = values};
}

}  // namespace nybble
