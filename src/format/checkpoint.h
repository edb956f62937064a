#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "format/matrix.h"

namespace nybble {

/// The tensors of a Hugging Face model folder, memory-mapped.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const;

  /// The weight of the layer `module` ("model.layers.0.mlp.up_proj"), in whichever encoding its
  /// tensors' types show. Copies nothing. Errors name the tensor that is missing or misshapen.
  HostMatrix matrix(const std::string& module, Shape expected) const;

  /// A one-dimensional float tensor, widened.
  std::vector<float> vector(const std::string& name, int64_t expected_size) const;
};

}  // namespace nybble
