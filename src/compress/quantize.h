#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "compress/derived.h"
#include "compress/recipe.h"
#include "compress/rounding.h"

namespace nybble {

class Calibrator;

struct QuantizeOptions {
  Recipe recipe = Recipe::automatic;
  std::vector<std::string> also;  ///< layers beyond the recipe: see `choose_layers`
  Scales scales = Scales::search;
  std::optional<Packing> format;  ///< by default that of the source's NVFP4, or else ModelOpt's
  bool weight_only = false;       ///< no activation scales; for compressed-tensors only
  /// Gives routed experts a global scale of one, at some cost in accuracy: transformers 5.17 takes
  /// theirs to be one, whatever the checkpoint says.
  bool unit_expert_scales = false;
  Calibrator* calibrator = nullptr;
  int threads = 0;  ///< zero: every core
  ShardOptions shards;
  OnProgress on_progress;  ///< in bytes of the source
};

/// Writes an NVFP4 copy of a model, as a `DerivedCheckpoint`. It holds one fused set's weights at a
/// time. Returns a report: the JSON object of docs/reference/quantization.md.
std::string quantize_checkpoint(const std::filesystem::path& source,
                                const std::filesystem::path& out,
                                const QuantizeOptions& options = {});

}  // namespace nybble
