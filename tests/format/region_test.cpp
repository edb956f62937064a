#include "format/region.h"

#include "format/codecs.h"
#include "format/scratch.h"
#include "seeds.h"

namespace nybble::scratch {
namespace {

constexpr Shape kShape = {7, 80};

/// Bytes from 1 to 126, which are also valid as codes and as scales of either format.
std::string varied(int64_t count) {
  std::string bytes;
  for (int64_t index = 0; index < count; ++index) {
    bytes += static_cast<char>(1 + index * 37 % 126);
  }
  return bytes;
}

std::vector<float> counting(int64_t count) {
  std::vector<float> values;
  for (int64_t index = 1; index <= count; ++index) {
    values.push_back(static_cast<float>(index));
  }
  return values;
}

Blobs every_packing() {
  const Blob fp8 = {"F8_E4M3", {7, 80}, varied(560)};
  return {{"plain.weight", f32({7, 80}, counting(560))},
          {"packed.weight", {"U8", {7, 40}, varied(280)}},
          {"packed.weight_scale", {"F8_E4M3", {7, 5}, varied(35)}},
          {"packed.weight_scale_2", f32({}, {3})},
          {"blocks.weight", fp8},
          {"blocks.weight_scale_inv", f32({3, 4}, counting(12))},
          {"rows.weight", fp8},
          {"rows.weight_scale", f32({7, 1}, counting(7))},
          {"whole.weight", fp8},
          {"whole.weight_scale", f32({}, {5})}};
}

TEST(Region, HoldsTheWholeMatrixsValues) {
  const Folder folder;
  put(folder / "config.json", R"({"quantization_config": {"weight_block_size": [3, 24]}})");
  put_tensors(folder / "model.safetensors", every_packing());
  const Checkpoint checkpoint(folder);
  for (const char* module : {"plain", "packed", "blocks", "rows", "whole"}) {
    const std::vector<float> whole = decode_matrix(checkpoint.matrix(module, kShape));
    for_seeds(100, [&](Random& random) {
      const int64_t top = random.between(0, 6);
      const int64_t left = random.between(0, 4);
      const Region region{top,
                          left * kNvfp4Block,
                          {random.between(1, 7 - top), random.between(1, 5 - left) * kNvfp4Block}};
      std::vector<float> expected;
      for (int64_t row = 0; row < region.shape.rows; ++row) {
        const auto first = whole.begin() + (region.first_row + row) * 80 + region.first_col;
        expected.insert(expected.end(), first, first + region.shape.cols);
      }
      const HostMatrix part = read_region(checkpoint.locate_matrix(module, kShape), region);
      EXPECT_EQ(decode_matrix(part), expected) << module << " from row " << region.first_row;
    });
  }
}

TEST(Region, ReadsOnlyItsOwnBlockScales) {
  Blobs blobs = every_packing();
  std::erase_if(blobs, [](const auto& entry) { return !entry.first.starts_with("packed"); });
  blobs.at("packed.weight_scale").bytes[5 * 5 + 3] = static_cast<char>(kE4m3Nan);
  const Folder folder;
  put_tensors(folder / "model.safetensors", blobs);
  const Checkpoint checkpoint(folder);
  const StoredMatrix stored = checkpoint.locate_matrix("packed", kShape);
  EXPECT_NO_THROW(read_region(stored, {0, 0, {5, 80}}));
  EXPECT_NO_THROW(read_region(stored, {0, 0, {7, 48}}));
  EXPECT_ERROR(read_region(stored, {4, 48, {3, 32}}), "NaN scale in row 5");
  EXPECT_ERROR(read_region(stored, {0, 8, {7, 16}}), "cut through blocks");
}

}  // namespace
}  // namespace nybble::scratch
