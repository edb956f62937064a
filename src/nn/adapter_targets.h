#pragma once

#include <string>
#include <vector>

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

}  // namespace nybble
