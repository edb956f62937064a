#pragma once

#include <functional>
#include <memory>

#include "autograd/tape.h"

namespace nybble {

/// A weight, and the tensor that it views if it can be trained.
struct Matrix {
  std::shared_ptr<const Weight> weight;
  Tensor source;
  /// If positive, `project` rounds the input to NVFP4 under this scale, as W4A4 kernels do.
  float input_scale = 0;
  Tensor saturation;  ///< optional: Backend::round_activations' counts
  /// For a stack of which the device holds only a part: makes sure of the matrices that have rows
  /// by these offsets. They stay until another layer runs.
  std::function<void(const Tensor& expert_offsets)> supply;
};

/// `tensor`, rounded if it is not an activation already.
Tensor as_activation(const Context& ctx, const Tensor& tensor);

/// x Wᵀ, or as `product` says, in the type `output`.
Var matmul(const Context& ctx, const Var& x, const Matrix& matrix, const Product& product,
           DType output);

/// sum + x Wᵀ, written over `sum`, whose value no gradient rule may have saved.
Var matmul_add(const Context& ctx, const Var& x, const Matrix& matrix, Product product,
               const Var& sum);

/// The rows `ids` of `table`.
Var embed(const Context& ctx, const Matrix& table, const Tensor& ids);

}  // namespace nybble
