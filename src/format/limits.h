#pragma once

// How large a checkpoint or an adapter may be. docs/reference/limits.md sets these beside real use.

#include <cstdint>

namespace nybble {

constexpr int64_t kMostHeaderBytes = 100'000'000;  ///< the safetensors format's own limit
constexpr int64_t kLongestTensorName = 1024;
constexpr int64_t kMostDimensions = 64;
constexpr int64_t kMostTensors = int64_t{1} << 22;  ///< with stacked experts taken one by one
constexpr int64_t kMostShards = int64_t{1} << 14;
constexpr int64_t kMostAdaptedLayers = int64_t{1} << 20;

}  // namespace nybble
