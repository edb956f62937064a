#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "compress/derived.h"
#include "compress/merge_rounding.h"

namespace nybble {

struct MergeOptions {
  /// By default, preserving for NVFP4 and FP8 weights, and nearest for the others.
  std::optional<MergeRounding> rounding;
  bool dequantize = false;  ///< write every quantized weight in BF16, adapted or not
  int threads = 0;          ///< zero: every core
  ShardOptions shards;
  OnProgress on_progress;
};

/// Writes a model with a PEFT adapter folded into it, into a new or empty folder, one matrix at a
/// time. Returns a report: the JSON object of docs/reference/merging.md.
std::string merge_adapter(const std::filesystem::path& source, const std::filesystem::path& adapter,
                          const std::filesystem::path& out, const MergeOptions& options = {});

/// Writes a model whose routers have the values in `routers`, a file from `save_parameters`,
/// rounded to their stored type. Returns the common keys of a report, as JSON.
std::string replace_routers(const std::filesystem::path& source,
                            const std::filesystem::path& routers, const std::filesystem::path& out,
                            const OnProgress& on_progress = {});

}  // namespace nybble
