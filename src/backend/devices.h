#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"
#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"

namespace nybble {

struct DeviceOptions {
  std::string device = "auto";  ///< "cpu", "cuda", or "auto": a GPU if one can do the work
  DType activations = DType::bf16;
  CpuOptions cpu;
  CudaOptions cuda;
};

/// Why this build cannot use a GPU here, or nothing if it can.
std::optional<std::string> gpu_obstacle();

std::shared_ptr<Backend> open_backend(const DeviceOptions& options);

}  // namespace nybble
