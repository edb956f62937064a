#pragma once

#include <memory>

#include "backend/cuda/device.h"
#include "backend/link.h"

namespace nybble::cuda {

/// Copies on streams of its own. The device must outlive it.
std::unique_ptr<Link> make_link(Device& device);

}  // namespace nybble::cuda
