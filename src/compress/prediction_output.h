#pragma once

#include <filesystem>
#include <functional>

#include "models/model.h"

namespace nybble {

/// Writes a copy of the model's checkpoint to a new or empty folder, with a prediction layer in
/// BF16 that the configs declare and exclude from quantization. `train` is called once the folder
/// is known to be usable, and leaves the layer's tensors in `layer`, under their stored names.
void write_with_prediction_layer(const Model& model, const Parameters& layer,
                                 const std::filesystem::path& out,
                                 const std::function<void()>& train);

}  // namespace nybble
