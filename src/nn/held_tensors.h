#pragma once

// Reading this rank's pieces of a table's tensors. On one rank they are the whole tensors.

#include <vector>

#include "format/checkpoint.h"
#include "nn/tensor_table.h"

namespace nybble {

/// One of `tensor.held_count()` matrices of `tensor.held_shape()`.
HostMatrix held_matrix(const Checkpoint& checkpoint, const BlockSpec& block,
                       const TensorSpec& tensor, int64_t index);
std::vector<HostMatrix> held_matrices(const Checkpoint& checkpoint, const BlockSpec& block,
                                      const TensorSpec& tensor);

std::vector<float> held_vector(const Checkpoint& checkpoint, const BlockSpec& block,
                               const TensorSpec& tensor);

}  // namespace nybble
