#pragma once

#include <memory>
#include <vector>

#include "compress/calibrator.h"
#include "compress/layer_pass.h"

namespace nybble {

struct CalibrationOptions {
  ModelOptions model;
  /// The most columns among which rounding errors feed back: a multiple of 16.
  int64_t span = 4096;
  int64_t batch_tokens = 4096;
  /// As LayerPassOptions' is. It is also called while a layer is rounded, so that it can cancel.
  std::function<void(int64_t done, int64_t total)> on_progress;
  std::function<void()> summon;  ///< as in LayerPassOptions
};

/// Runs the source on `sequences`, a layer at a time, and takes each layer's input scales and
/// rounding from its inputs (docs/internals/rounding.md). It serves one `quantize_checkpoint` call.
std::unique_ptr<Calibrator> calibrate_on(std::vector<std::vector<Token>> sequences,
                                         CalibrationOptions options = {});

}  // namespace nybble
