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
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    return false;
  }
  // On Hopper kernels start early and run in clusters. The driver would translate an older GPU's
  // PTX for it, but that was compiled without the waits.
  const bool for_hopper = attributes.binaryVersion / 10 == 9;
  return !for_hopper || attributes.ptxVersion >= 90;
}

}  // namespace nybble::cuda
