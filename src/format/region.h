#pragma once

// Reading some rows and columns of a stored matrix, and none of its other weights.

#include "format/checkpoint.h"

namespace nybble {

struct Region {
  int64_t first_row = 0;
  int64_t first_col = 0;
  Shape shape;
};

/// The region's scales are read once, to refuse any that are not valid. Whole rows point into the
/// file; some of the columns are a copy, and so is FP8, which is widened on `threads` if there are
/// any.
HostMatrix read_region(const StoredMatrix& stored, const Region& region,
                       ThreadPool* threads = nullptr);

}  // namespace nybble
