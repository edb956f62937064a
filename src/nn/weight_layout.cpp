#include "nn/weight_layout.h"

#include <algorithm>
#include <span>

#include "core/dtype.h"
#include "core/error.h"

namespace nybble {
namespace {

WeightLayout whole_blocks(const WeightSizes& sizes, int64_t limit) {
  const int64_t largest = sizes.least() - sizes.fixed;
  const int64_t buffers = sizes.fixed + 2 * largest <= limit ? 2 : 1;
  return {.resident = std::vector(sizes.blocks.size(), false),
          .buffers = buffers,
          .buffer_bytes = largest,
          .bytes = sizes.fixed + buffers * largest};
}

}  // namespace

int64_t WeightSizes::total() const {
  int64_t bytes = fixed;
  for (const Block& block : blocks) {
    bytes += block.dense + block.experts * expert_bytes;
  }
  return bytes;
}

int64_t WeightSizes::least() const {
  int64_t largest = 0;
  for (const Block& block : blocks) {
    largest = std::max(largest, block.dense + block.experts * expert_bytes);
  }
  return fixed + largest;
}

int64_t default_weight_memory(const WeightSizes& sizes, int64_t free) {
  return sizes.total() <= free / 10 * 9 ? sizes.total() : std::max(free / 10 * 7, sizes.least());
}

void check_weight_memory(int64_t limit, int64_t least) {
  constexpr int64_t kKiB = 1024;
  constexpr int64_t kMiB = kKiB * kKiB;
  const std::string enough =
      least < 16 * kMiB ? str(ceil_div(least, kKiB), "KiB") : str(ceil_div(least, kMiB), "MiB");
  require(limit >= least, "--weight-memory leaves a model ", limit,
          " bytes, and its largest layer, ", "or its embedding and head, must fit: give at least ",
          enough, " for each model");
}

WeightLayout plan_weights(const WeightSizes& sizes, int64_t limit) {
  check_weight_memory(limit, sizes.least());
  const auto layers = std::span(sizes.blocks).first(sizes.blocks.size() - 1);
  int64_t largest = 0;
  int64_t dense = 0;
  int64_t widest = 0;
  int64_t experts = 0;
  for (const WeightSizes::Block& layer : layers) {
    largest = std::max(largest, layer.dense);
    dense += layer.dense;
    widest = std::max(widest, layer.experts);
    experts += layer.experts;
  }
  int64_t left =
      limit - sizes.fixed - sizes.blocks.back().dense - largest - widest * sizes.expert_bytes;
  if (left < 0) {
    return whole_blocks(sizes, limit);
  }

  WeightLayout layout{.resident = std::vector(sizes.blocks.size(), false),
                      .buffers = 1,
                      .buffer_bytes = largest,
                      .cached_experts = widest};
  layout.resident.back() = true;
  const auto afford = [&](int64_t bytes) {
    const bool can = bytes <= left;
    left -= can ? bytes : 0;
    return can;
  };
  const auto cache_up_to = [&](int64_t count) {
    while (layout.cached_experts < std::min(count, experts) && afford(sizes.expert_bytes)) {
      ++layout.cached_experts;
    }
  };
  layout.buffers += afford(largest) ? 1 : 0;
  cache_up_to(2 * widest);
  if (afford(dense - layout.buffers * largest)) {
    layout.resident.assign(sizes.blocks.size(), true);
    layout.buffers = 0;
  } else {
    for (size_t index = 0; index < layers.size(); ++index) {
      layout.resident[index] = afford(layers[index].dense);
    }
  }
  cache_up_to(experts);
  layout.bytes = limit - left;
  return layout;
}

}  // namespace nybble
