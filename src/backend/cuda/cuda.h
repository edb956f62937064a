#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace nybble {

/// How kernels are queued. Each way includes the one before, and all give the same bits.
enum class CudaLaunches : uint8_t {
  serial,  ///< one after the other, so that a profile shows each one's own time
  early,   ///< on Hopper a kernel may start while the one before it runs
  graphs,  ///< repeatable passes become CUDA graphs
};

struct CudaOptions {
  int index = 0;  ///< which GPU
  /// Use only the kernels that run on every GPU, as NYBBLE_CUDA_KERNELS=portable does.
  bool portable = false;
  /// NYBBLE_CUDA_LAUNCHES can lower it.
  CudaLaunches launches = CudaLaunches::graphs;
};

/// Why no GPU can be used (no driver, no device, one older than sm_80), or nothing if one can.
std::optional<std::string> cuda_obstacle();

std::shared_ptr<Backend> make_cuda_backend(const CudaOptions& options = {});

}  // namespace nybble
