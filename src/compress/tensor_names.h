#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "format/safetensors.h"

// What the name of a checkpoint's tensor says.

namespace nybble {

/// The name without its last part: the module of a weight, a bias or a scale.
std::string owner_of(const std::string& tensor);

/// The layer whose weight this is, in any encoding, or nothing if it is no matrix.
std::optional<std::string> module_of_weight(const TensorHeader& tensor);

/// Whether a layer or tensor belongs to a prediction layer of a model with that many others.
bool in_prediction_layer(const std::string& name, int64_t layers);

/// The number in "model.layers.N.", if the name begins so.
std::optional<int64_t> layer_number(const std::string& name);

}  // namespace nybble
