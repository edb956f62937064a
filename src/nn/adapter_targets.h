#pragma once

#include <string>
#include <vector>

#include "format/adapter_file.h"
#include "nn/tensor_table.h"

namespace nybble {

struct LinearLayer {
  size_t block = 0;
  TensorSpec spec;
};

/// All that can be adapted. A head that shares the embedding's weight is not in the table, but is
/// among them.
std::vector<LinearLayer> linear_layers(const TensorTable& table);

/// Those that AdapterOptions::targets names. A target that matches none is an error.
std::vector<LinearLayer> chosen_layers(const TensorTable& table, std::vector<std::string> targets);

struct SavedLayer {
  LinearLayer layer;
  std::vector<size_t> entries;  ///< where the file has each of its matrices
};

/// The layers that a saved adapter covers. An entry that has no place, or another shape, is an
/// error, which calls the adapter `what`.
std::vector<SavedLayer> saved_layers(const TensorTable& table, const AdapterFile& file,
                                     const std::string& what);

}  // namespace nybble
