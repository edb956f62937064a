#pragma once

// Latent attention on Hopper. The kernels of backend.h state what these functions do.

#include "backend/arguments.h"
#include "backend/cuda/device.h"

namespace nybble::cuda::hopper {

/// Keys of 576, values of 512 and a multiple of 64 heads. The batch has no say in it.
bool has_attention(const Device& device, const Attention& attention);

// attention.cu
void attend(const Device& device, const Attention& attention, const AttentionOutput& output);

// attention_spread.cu
/// Whether the batch is so small that attend_spread, which gives the same bits, is the faster.
bool worth_spreading(const Device& device, const Attention& attention);
void attend_spread(const Device& device, const Attention& attention, const AttentionOutput& output);

// attention_gradient.cu
void attend_gradient(const Device& device, const Attention& attention,
                     const AttentionOutput& output, const Tensor& doutput,
                     const AttentionGradients& gradients);

}  // namespace nybble::cuda::hopper
