#pragma once

#include <span>
#include <string>

#include "compress/merge_rounding.h"
#include "format/json.h"

namespace nybble {

struct MergedMatrix {
  std::string module;
  std::string format;  ///< that it was written in: "nvfp4", "bf16"...
  Survival sums;
};

/// What is left of an update: overall, by format and by layer, and warnings if it is little.
Json merge_report(std::span<const MergedMatrix> matrices);

}  // namespace nybble
