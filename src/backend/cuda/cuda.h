#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace nybble {

/// Why no GPU can be used (no driver, no device, one older than sm_80), or nothing if one can.
std::optional<std::string> cuda_obstacle();

std::shared_ptr<Backend> make_cuda_backend(int device = 0);

}  // namespace nybble
