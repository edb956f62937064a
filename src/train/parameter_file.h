#pragma once

// Safetensors files of whole f32 matrices, which are the same in every layout. Every rank makes the
// same calls, and rank 0 writes.

#include <filesystem>

#include "autograd/parameters.h"
#include "format/safetensors.h"

namespace nybble {

/// One of a parameter's matrices, in a tensor of that parameter's shape.
struct StoredPart {
  std::string name;
  const Parameter* parameter = nullptr;
  size_t index = 0;  ///< among its whole_names
  Tensor tensor;

  TensorHeader header() const;
};

void save_parts(Backend& backend, const Communicator& ranks, std::span<const StoredPart> parts,
                const std::filesystem::path& file, const Metadata& metadata);

/// Fails, and changes nothing, unless the file holds just these parts. `check` sees it first.
void load_parts(Backend& backend, const Communicator& ranks, std::span<const StoredPart> parts,
                const std::filesystem::path& file, const std::function<void(Metadata)>& check);

/// Writes the parameters' masters, under their names.
void save_parameters(Backend& backend, const Parameters& parameters,
                     const std::filesystem::path& file);

/// Fails, and changes nothing, unless the file holds just these parameters.
void load_parameters(Backend& backend, Parameters& parameters, const std::filesystem::path& file);

}  // namespace nybble
