#pragma once

#include <algorithm>
#include <bit>

#include "backend/arguments.h"
#include "backend/cuda/launch.cuh"

namespace nybble::cuda {

/// A KeyLayout as a kernel sees it.
struct DeviceLayout {
  const int* offsets;
  const int* sequences;
  const int* positions;
  const int* pages;
  int64_t most_pages;
  int page_bits;

  explicit DeviceLayout(const KeyLayout& layout)
      : offsets(layout.offsets.data<int>()),
        sequences(layout.sequences.data<int>()),
        positions(layout.positions.data<int>()),
        pages(layout.pages.data<int>()),
        most_pages(layout.pages.cols()),
        page_bits(std::min(std::countr_zero(static_cast<uint64_t>(layout.page_size)), 30)) {}

  __device__ int key_row(int sequence, int position) const {
    const int within = position & ((1 << page_bits) - 1);
    return pages[sequence * most_pages + (position >> page_bits)] + within;
  }
};

}  // namespace nybble::cuda
