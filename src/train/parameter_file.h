#pragma once

#include <filesystem>

#include "autograd/parameters.h"

namespace nybble {

/// Writes the parameters' f32 masters to a safetensors file, under their names.
void save_parameters(Backend& backend, const Parameters& parameters,
                     const std::filesystem::path& file);

/// Fails, and changes nothing, unless the file holds just these parameters.
void load_parameters(Backend& backend, Parameters& parameters, const std::filesystem::path& file);

}  // namespace nybble
