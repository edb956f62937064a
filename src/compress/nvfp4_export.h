#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compress/derived.h"
#include "models/config.h"

namespace nybble {

/// From "modelopt" or "compressed-tensors".
Packing format_named(std::string_view name);
std::string_view packing_name(Packing packing);

/// A scale, which ModelOpt's format stores as it is and compressed-tensors' as its reciprocal.
struct ExportedScale {
  float value = 1;
  const StoredTensor* source = nullptr;  ///< if it was read from one, whose bits are then kept
};

/// How NVFP4 layers are written.
struct Nvfp4Export {
  Packing format = Packing::modelopt;
  bool input_scales = true;  ///< without them, engines keep 16-bit activations

  void declare(const std::string& module, Shape shape, std::vector<TensorHeader>& headers) const;

  /// Appends the tensors of `declare`. The matrix's own global scale is not read.
  void append(const HostMatrix& matrix, ExportedScale global_scale, ExportedScale input_scale,
              ShardWriter& writer) const;

  /// Replaces the output's quantization settings with those that describe what `steps` write.
  void configure(const ModelConfig& model, const std::vector<WriteStep>& steps,
                 DerivedCheckpoint& out) const;
};

}  // namespace nybble
