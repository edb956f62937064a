#pragma once

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {

/// One block of a product, with both sides widened to f32: any encoding, on any instruction set.
void multiply_floats(const Kernels& kernels, const BlockProduct& work);

}  // namespace nybble::cpu
