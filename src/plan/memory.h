#pragma once

#include "plan/hardware.h"
#include "plan/share.h"

namespace nybble::plan {

/// One rank's bytes in one place, at their peak.
struct Parts {
  int64_t weights = 0;
  int64_t adapter = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;  ///< the adapter in f32, and AdamW's moments
  int64_t activations = 0;
  int64_t cache = 0;

  int64_t total() const { return weights + adapter + gradients + optimizer + activations + cache; }
};

struct Memory {
  Parts device;
  Parts host;
};

Memory estimate_memory(const Share& share, const Job& job, const Setup& setup, const Gpu& gpu);

/// The most that a rank would pin of its streamed weights.
int64_t travelling_bytes(const Share& share, const Setup& setup);

/// The most that a run's folder holds, which is while one checkpoint replaces another.
int64_t run_folder_bytes(const Outline& outline, const Job& job);

}  // namespace nybble::plan
