#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "compress/rounding.h"
#include "format/shards.h"

namespace nybble {

struct QuantizeOptions {
  std::vector<std::string> also;  ///< layers beyond the default recipe: see `choose_layers`
  Scales scales = Scales::search;
  int threads = 0;  ///< zero: every core
  ShardOptions shards;

  /// Told the bytes of the source that are done, and their total. It may throw to cancel.
  std::function<void(int64_t done, int64_t total)> on_progress;
};

/// Writes an NVFP4 copy of a model, in ModelOpt's format, into a new or empty folder. It holds one
/// layer's weights at a time. Returns a report: the JSON object of docs/checkpoints.md.
std::string quantize_checkpoint(const std::filesystem::path& source,
                                const std::filesystem::path& out,
                                const QuantizeOptions& options = {});

}  // namespace nybble
