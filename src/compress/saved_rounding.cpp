#include "compress/saved_rounding.h"

#include <array>
#include <cstring>

#include "core/error.h"

namespace nybble {
namespace {

/// The global scale, and the two sums of a RoundingError.
using Figures = std::array<double, 3>;

/// A layer's codes, block scales and figures, end to end.
TensorHeader header_of(const UsedTensor& layer) {
  const int64_t size = layer.spec->shape.size();
  return {layer.name, "U8", {size / 2 + size / kNvfp4Block + int64_t{sizeof(Figures)}}};
}

}  // namespace

void save_rounding(const std::filesystem::path& file, std::span<const FusedSet> sets,
                   const std::function<RoundedSet(const FusedSet&)>& round) {
  std::vector<TensorHeader> headers;
  for (const FusedSet& set : sets) {
    for (const UsedTensor* layer : set) {
      headers.push_back(header_of(*layer));
    }
  }
  SafetensorsWriter writer(file, headers);
  for (const FusedSet& set : sets) {
    const RoundedSet rounded = round(set);
    for (const RoundedMatrix& matrix : rounded.matrices) {
      const Figures figures = {rounded.global_scale, matrix.error.error, matrix.error.signal};
      writer.append(matrix.codes.data(), std::ssize(matrix.codes));
      writer.append(matrix.block_scales.data(), std::ssize(matrix.block_scales));
      writer.append(figures.data(), sizeof(figures));
    }
  }
  writer.commit();
}

std::optional<RoundedSet> read_rounding(const SafetensorsFile& file, const FusedSet& set) {
  if (!file.tensors().contains(set.front()->name)) {
    return std::nullopt;
  }
  RoundedSet rounded;
  for (const UsedTensor* layer : set) {
    const StoredTensor& stored = file.at(layer->name);
    require(stored.bytes() == header_of(*layer).bytes(), stored.file->path().string(), ": ",
            stored.name, " has the wrong size: delete the unfinished output");
    const int64_t size = layer->spec->shape.size();
    const auto* codes = reinterpret_cast<const uint8_t*>(stored.data);
    const uint8_t* scales = codes + size / 2;
    const uint8_t* end = scales + size / kNvfp4Block;
    Figures figures{};
    std::memcpy(figures.data(), end, sizeof(figures));
    rounded.global_scale = static_cast<float>(figures[0]);
    rounded.matrices.push_back({{codes, scales}, {scales, end}, {figures[1], figures[2]}});
    stored.release();
  }
  return rounded;
}

}  // namespace nybble
