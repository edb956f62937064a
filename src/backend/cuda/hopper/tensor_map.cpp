#include "backend/cuda/hopper/tensor_map.h"

#include <cudaTypedefs.h>

#include "backend/cuda/device.h"
#include "core/error.h"

namespace nybble::cuda::hopper {
namespace {

/// Found at run time, so that nothing links to the driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, &found),
        "look into the driver");
  require(found == cudaDriverEntryPointSuccess, "the NVIDIA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap map_boxes(const MatrixArray& array, int box_rows) {
  static const auto encode = find_encoder();
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {wide(array.cols), wide(array.rows), wide(array.matrices)};
  const cuuint64_t strides[] = {wide(2 * array.row_stride), wide(2 * array.matrix_stride)};
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void*>(array.start), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "CUDA failed to describe ", array.matrices, " matrices of ",
          Shape{array.rows, array.cols}, " to the copy engine: error ", static_cast<int>(status));
  return map;
}

}  // namespace nybble::cuda::hopper
