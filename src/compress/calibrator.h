#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compress/recipe.h"
#include "compress/rounding.h"
#include "format/json.h"
#include "models/config.h"

namespace nybble {

/// What `quantize` is about to do. Everything here stays valid until its report is made.
struct QuantizePlan {
  const Checkpoint& source;
  const ModelConfig& config;
  const TensorTable& table;
  /// For each block of the table, the sets that will be NVFP4, including any that already are.
  const std::vector<std::vector<FusedSet>>& sets;
  Scales scales;
  std::filesystem::path scratch;  ///< outlives a kill, for the next run of the same job
  int64_t shard_bytes = 0;        ///< a resumed run goes back by at most this much output
};

/// What data tells `quantize`, one block of the table at a time.
class Calibrator {
 public:
  Calibrator() = default;
  Calibrator(const Calibrator&) = delete;
  Calibrator& operator=(const Calibrator&) = delete;
  virtual ~Calibrator() = default;

  /// Its options and a digest of its tokens. An interrupted run resumes only if this is the same.
  virtual std::string identity() const = 0;

  virtual void start(const QuantizePlan& plan) = 0;

  /// The most that it will add to the scratch folder. It is asked after `start`.
  virtual int64_t scratch_bytes() const { return 0; }

  /// Precedes the calls about a block's sets. Blocks come in rising order, but those with no sets
  /// are left out, and a resumed run may begin at any set of any block. The answers must not
  /// depend on where it began.
  virtual void enter(size_t block) = 0;

  /// Rounds a set that is not NVFP4 yet. `weights` are finite, and in the set's order.
  virtual RoundedSet round(const FusedSet& set, std::span<const HostMatrix> weights,
                           ThreadPool& threads) = 0;

  /// The magnitude that the set's input scale must cover. It is asked after `round`, and also of
  /// sets that were NVFP4 already. Nothing leaves the source's scale, or else the estimate.
  virtual std::optional<float> largest_input(const FusedSet& set) = 0;

  /// Adds its own keys to the report. It is the last call.
  virtual void describe(Json& report) const = 0;
};

}  // namespace nybble
