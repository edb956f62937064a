#pragma once

#include <span>

#include "backend/cuda/device.h"

namespace nybble::cuda {

constexpr int kMostOrderedTerms = 16;

/// y = the terms, all bf16 or all f32, added in f32 from the first to the last.
void add_in_order(const Device& device, std::span<const Tensor> terms, const Tensor& y);

}  // namespace nybble::cuda
