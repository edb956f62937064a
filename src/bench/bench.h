#pragma once

// Times the engine on random weights of GLM-5.2's shapes: see docs/figures/performance.md.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/devices.h"
#include "models/memory.h"

namespace nybble::bench {

struct Options {
  DeviceOptions device;
  uint64_t seed = 0;
  bool miniature = false;  ///< the same structure at a tiny width, to try the benchmarks themselves

  // A part has several standard cases. Given any of these, it runs the first with them instead.

  std::vector<int64_t> tokens;  ///< in one step; so for decoding, the sequences
  std::optional<int64_t> layers;
  std::optional<int64_t> dense_layers;
  std::optional<int64_t> context;  ///< the prompts' length, in decode, draft and rl
  std::optional<int64_t> rank;
  std::vector<std::string> targets;  ///< of the adapter
  std::vector<std::string> also;     ///< in NVFP4, besides the routed experts

  MemoryOptions memory;  ///< for the parts that stream
};

struct Figure {
  std::string name;
  std::variant<bool, int64_t, double, std::string> value;
};

/// One case's figures. "part" comes first, and "correct" says whether the results passed a check.
using Row = std::vector<Figure>;
using Report = std::function<void(const Row&)>;

/// Reports the device's rates, and then each case of each part: experts, attention, decode, draft,
/// prefill, train and rl, which are the default on a GPU; share, recipe, and the three that stream.
/// On the CPU the default is the experts.
void run(std::vector<std::string> parts, const Options& options, const Report& report);

}  // namespace nybble::bench
