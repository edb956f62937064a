#pragma once

#include "format/matrix.h"

namespace nybble {

/// Whether `copy` has the shape and values of `original`, but for rounding to a 16-bit type.
bool is_rounded_copy(const HostMatrix& copy, const HostMatrix& original);

}  // namespace nybble
