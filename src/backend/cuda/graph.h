#pragma once

#include "backend/backend.h"
#include "backend/cuda/device.h"

namespace nybble::cuda {

/// Backend::repeatable by a CUDA graph. The device must outlive every call of the result.
Backend::Pass graphed(Device& device, Backend::Pass pass);

}  // namespace nybble::cuda
