#include "compress/prune_tensors.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/error.h"

namespace nybble {
namespace {

constexpr int64_t kCopyBytes = int64_t{64} << 20;

/// A number that is a whole segment of a dotted name.
struct Segment {
  int64_t value = 0;
  size_t begin = 0;
  size_t end = 0;
};

std::optional<Segment> number_after(const std::string& name, std::string_view marker) {
  const size_t place = name.find(marker);
  if (place == std::string::npos) {
    return std::nullopt;
  }
  Segment number{.begin = place + marker.size()};
  const auto [end, error] =
      std::from_chars(name.data() + number.begin, name.data() + name.size(), number.value);
  number.end = end - name.data();
  const bool whole = error == std::errc() && (number.end == name.size() || *end == '.');
  return whole ? std::optional(number) : std::nullopt;
}

const std::vector<int64_t>* survivors(const std::string& name, const PruningRecord& record) {
  const auto found = record.kept.find(layer_of(name).value_or(-1));
  return found == record.kept.end() ? nullptr : &found->second;
}

void keep_rows(PrunedTensor& tensor, const std::vector<int64_t>& kept, int64_t experts) {
  const StoredTensor& source = *tensor.source;
  if (source.shape.empty() || source.shape[0] == 1 || source.size() == 0) {
    return;  // a scale that all the experts share
  }
  require(source.shape[0] == experts, source.file->path().string(), ": ", source.name, " is ",
          source.description(), ", which has no row of its own for each of ", experts,
          " experts, so it cannot be pruned: store that layer unquantized");
  const int64_t row_bytes = source.bytes() / experts;
  tensor.header.shape[0] = std::ssize(kept);
  tensor.ranges.clear();
  for (const int64_t expert : kept) {
    tensor.ranges.push_back({expert * row_bytes, row_bytes});
  }
}

}  // namespace

void PrunedTensor::append_to(ShardWriter& writer) const {
  for (const auto& [offset, bytes] : ranges) {
    for (int64_t done = 0; done < bytes; done += kCopyBytes) {
      const std::byte* piece = source->data + offset + done;
      const int64_t size = std::min(kCopyBytes, bytes - done);
      writer.append(piece, size);
      source->file->release(piece, size);
    }
  }
}

std::optional<int64_t> layer_of(const std::string& name) {
  const std::optional<Segment> layer = number_after(name, "layers.");
  return layer ? std::optional(layer->value) : std::nullopt;
}

bool spans_experts(const std::string& name) {
  constexpr std::array kOwners = {".mlp.gate.", ".mlp.experts.", ".block_sparse_moe."};
  const auto owns = [&](const char* owner) { return name.find(owner) != std::string::npos; };
  return std::ranges::any_of(kOwners, owns) && !number_after(name, ".experts.");
}

std::optional<std::string> pruned_name(const std::string& name, const PruningRecord& record) {
  const std::vector<int64_t>* kept = survivors(name, record);
  const std::optional<Segment> expert = number_after(name, ".experts.");
  if (kept == nullptr || !expert) {
    return name;
  }
  const auto place = std::ranges::lower_bound(*kept, expert->value);
  if (place == kept->end() || *place != expert->value) {
    return std::nullopt;
  }
  return name.substr(0, expert->begin) + std::to_string(place - kept->begin()) +
         name.substr(expert->end);
}

std::vector<PrunedTensor> prune_tensors(const TensorMap& source, const PruningRecord& record) {
  std::vector<PrunedTensor> tensors;
  for (const auto& [name, stored] : source) {
    const std::optional<std::string> new_name = pruned_name(name, record);
    if (!new_name) {
      continue;
    }
    tensors.push_back({{*new_name, stored.dtype, stored.shape}, &stored, {{0, stored.bytes()}}});
    if (const auto* kept = survivors(name, record); kept != nullptr && spans_experts(name)) {
      keep_rows(tensors.back(), *kept, record.source_experts);
    }
  }
  return tensors;
}

}  // namespace nybble
