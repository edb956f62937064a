#include "backend/cuda/hopper/product_kernel.cuh"

namespace nybble::cuda::hopper {

template void run_plan<true, false>(const Device& device, const Plan& plan);

}  // namespace nybble::cuda::hopper
