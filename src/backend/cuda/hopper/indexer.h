#pragma once

// The sparse-attention indexer on Hopper.

#include <cstdint>

#include "backend/arguments.h"
#include "backend/cuda/device.h"

namespace nybble::cuda::hopper {

/// 32 or 64 heads of 128. The batch has no say in it.
bool has_indexer(const Device& device, const Indexing& indexing);

// indexer.cu
void select_keys(const Device& device, const Indexing& indexing, const Tensor& selection);

/// Some consecutive tokens' scores as rank_of gives them, then zeros up to a multiple of 64.
/// Tokens that see no more than top_k keys have none.
struct Ranks {
  uint32_t* rows;
  int pitch;
  int first_token;
  int tokens;
};

// indexer_top_k.cu
/// Fills those tokens' rows of `selection`.
void list_best(const Device& device, const Ranks& ranks, const KeyLayout& layout,
               const Tensor& selection);

}  // namespace nybble::cuda::hopper
