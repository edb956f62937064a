#pragma once

#include "backend/backend.h"
#include "backend/cuda/device.h"

namespace nybble::cuda {

/// The GPU of a back end from make_cuda_backend.
Device& device_of(Backend& backend);

}  // namespace nybble::cuda
