#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "compress/prune_choice.h"
#include "format/shards.h"
#include "models/model.h"

namespace nybble {

struct PruneOptions {
  int64_t keep = 0;  ///< routed experts in each layer
  PruneMethod method = PruneMethod::reap;
  uint64_t seed = 0;  ///< of the random method

  /// Calibration tokens. They are not needed with `statistics`, nor by the random method.
  std::vector<std::vector<Token>> sequences;
  std::filesystem::path statistics;  ///< an earlier run's output, or its file of statistics
  /// If there are any, the result is compared with the source on them.
  std::vector<std::vector<Token>> held_out;

  ModelOptions model;
  int64_t batch_tokens = 4096;
  ShardOptions shards;
  /// Told the stage ("measuring", "writing", "comparing") and how far it is. It may throw to
  /// cancel.
  std::function<void(const std::string& stage, int64_t done, int64_t total)> on_progress;
  std::function<void()> summon;  ///< as in LayerPassOptions
};

/// Writes a copy of a model with fewer routed experts into a new or empty folder. It holds one
/// layer's weights at a time, and the same call goes on from where an interrupted one stopped.
/// Returns a report: the JSON object of docs/reference/pruning.md.
std::string prune_checkpoint(const std::filesystem::path& source, const std::filesystem::path& out,
                             const PruneOptions& options);

}  // namespace nybble
