#pragma once

#include "core/arena.h"

namespace nybble::cuda {

/// Host memory that GPU number `index` reaches at the same addresses.
Arena::Allocator pinned_allocator(int index);

}  // namespace nybble::cuda
