#pragma once

#include <span>

#include "backend/arguments.h"
#include "backend/cuda/device.h"
#include "backend/projections.h"

namespace nybble::cuda::hopper {

/// Larger stacks are left to the portable kernels, as the schedule must fit in shared memory.
constexpr int kMostExperts = 2048;

/// Whether one kernel can make the sum. That depends on its weights, and never on the batch.
bool takes(const Sum& sum, const Product& product);

/// Makes sums that it takes, and `gated` if it is present, as Backend::project does. Terms have
/// their own scales, so the product's is ignored.
void multiply(const Device& device, std::span<const Sum> sums, const Product& product,
              const Tensor& gated = {});

}  // namespace nybble::cuda::hopper
