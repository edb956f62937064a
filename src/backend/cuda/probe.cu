#include "backend/cuda/kernels.h"

namespace nybble::cuda {
namespace {

/// Compiled for the same architectures as every other kernel.
__global__ void probe_kernel() {}

}  // namespace

bool has_kernels_for_current_device() {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, probe_kernel);
  const cudaError_t status = cudaGetLastError();
  return status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction;
}

}  // namespace nybble::cuda
