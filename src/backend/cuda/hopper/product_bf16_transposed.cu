#include "backend/cuda/hopper/product_kernel.cuh"

namespace nybble::cuda::hopper {

template void run_plan<false, true>(const Device& device, const Plan& plan);

}  // namespace nybble::cuda::hopper
