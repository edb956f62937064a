#pragma once

// SwiGLU's one formula, so that a product that fuses it gives the bits of the plain kernel.

#include "backend/cuda/pack.cuh"

namespace nybble::cuda {

/// Far more accurate than the bf16 that its results become.
__device__ inline float quick_sigmoid(float x) {
  return __fdividef(1, __fadd_rn(1, __expf(-x)));
}

__device__ inline Pack swiglu(const Pack& gate, const Pack& up) {
  return make_pack([&](int i) { return gate[i] * quick_sigmoid(gate[i]) * up[i]; });
}

}  // namespace nybble::cuda
