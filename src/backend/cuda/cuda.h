#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace nybble {

struct CudaOptions {
  int index = 0;  ///< which GPU
  /// Use only the kernels that run on every GPU, as NYBBLE_CUDA_KERNELS=portable does.
  bool portable = false;
};

/// Why no GPU can be used (no driver, no device, one older than sm_80), or nothing if one can.
std::optional<std::string> cuda_obstacle();

std::shared_ptr<Backend> make_cuda_backend(const CudaOptions& options = {});

}  // namespace nybble
