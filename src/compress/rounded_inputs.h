#pragma once

// W4A4: NVFP4 layers that also round their inputs to NVFP4.

#include <string>
#include <vector>

#include "models/model.h"

namespace nybble {

/// The options for the same model with W4A4 arithmetic, under the checkpoint's input scales. Layers
/// that serving engines fuse take the largest of their scales, and so do all of a layer's experts.
/// Loading fails if a scale is missing, or if no layer is NVFP4.
ModelOptions with_rounded_inputs(ModelOptions options);

/// What became of one layer's inputs, in blocks of 16. Experts count together.
struct Saturation {
  std::string module;
  float input_scale = 0;
  int64_t blocks = 0;
  int64_t saturated = 0;  ///< too large for the largest block scale, and so clipped
};

/// Since the model was loaded, in the table's order. Empty unless it rounds its inputs.
std::vector<Saturation> saturation_of(const Model& model);

}  // namespace nybble
