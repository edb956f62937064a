// A GPU's read bandwidth, from a kernel that does nothing else, and its bf16 rate, from cuBLAS.

#include <cuda_profiler_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <memory>

#include "backend/cuda/cuda.h"
#include "backend/cuda/launch.cuh"
#include "backend/peaks.h"
#include "core/random.h"

namespace nybble {
namespace cuda {
namespace {

constexpr int kSide = 8192;    ///< of the square matrices
constexpr int kMatrices = 16;  ///< 2 GiB in all
constexpr int kLoads = 4;      ///< that each thread has in flight

/// Random values, because zeros take less power and so run at higher clocks.
void fill_with_bell_curve(const Device& device, const Tensor& tensor) {
  bf16* values = activations(tensor);
  for_each(device, tensor.size(), [=] __device__(int64_t index) {
    const uint64_t bits = random_bits(0, index);
    const auto sum = (bits & 0xFFFFF) + (bits >> 20 & 0xFFFFF) + (bits >> 40 & 0xFFFFF);
    values[index] = __float2bfloat16(static_cast<float>(sum) * 0x1p-19F - 3);
  });
}

/// A block reads one run of memory. The store that almost never happens keeps the loads alive.
__global__ void read_kernel(const uint4* data, uint32_t* sink) {
  const uint4* first = data + int64_t{blockIdx.x} * blockDim.x * kLoads + threadIdx.x;
  uint32_t mixed = 0;
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const uint4 words = __ldcs(first + load * blockDim.x);
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (mixed == 1) {
    *sink = mixed;
  }
}

/// The seconds that one call takes in the best of some short bursts.
template <typename Call>
double best_seconds(const Device& device, int bursts, const Call& call) {
  constexpr int kCalls = 6;
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int burst = 0; burst < bursts; ++burst) {
    device.synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int repeat = 0; repeat < kCalls; ++repeat) {
      call();
    }
    device.synchronize();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count() / kCalls;
}

double read_rate(const Device& device, const Tensor& data) {
  const Tensor sink = device.scratch<uint32_t>(1);
  const Grid grid{.x = data.bytes() / (Grid{}.threads * kLoads * int64_t{sizeof(uint4)})};
  const auto read = [&] {
    launch(device, read_kernel, grid, data.data<const uint4>(), sink.data<uint32_t>());
  };
  return static_cast<double>(data.bytes()) / best_seconds(device, 25, read);
}

/// Null if it is not installed. Nothing else needs it, so it is not linked.
void* open_cublas() {
  const std::string name = str("libcublas.so.", CUDART_VERSION / 1000);
  void* library = dlopen(name.c_str(), RTLD_LAZY);
  return library != nullptr ? library
                            : dlopen(("/usr/local/cuda/lib64/" + name).c_str(), RTLD_LAZY);
}

/// Calls a cuBLAS function, whose parameters must have exactly the arguments' types.
template <typename... Arguments>
void call_cublas(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  require(function != nullptr, "cuBLAS has no function ", name);
  const int status = function(arguments...);
  require(status == 0, name, " failed with status ", status);
}

double product_rate(const Device& device, void* cublas, const Tensor& data) {
  constexpr int kPlain = 0;
  constexpr int kTransposed = 1;
  constexpr int kComputeF32 = 68;
  constexpr int kAnyAlgorithm = -1;
  const float one = 1;
  const float zero = 0;
  const auto matrix = [&](int index) { return data.row_range(index * kSide, kSide).data(); };

  void* handle = nullptr;
  call_cublas(cublas, "cublasCreate_v2", &handle);
  const std::shared_ptr<void> owner(
      handle, reinterpret_cast<int (*)(void*)>(dlsym(cublas, "cublasDestroy_v2")));
  call_cublas(cublas, "cublasSetStream_v2", handle, device.stream());
  const auto multiply = [&] {
    call_cublas(cublas, "cublasGemmEx", handle, kTransposed, kPlain, kSide, kSide, kSide, &one,
                matrix(0), CUDA_R_16BF, kSide, matrix(1), CUDA_R_16BF, kSide, &zero, matrix(2),
                CUDA_R_16BF, kSide, kComputeF32, kAnyAlgorithm);
  };
  return 2.0 * kSide * kSide * kSide / best_seconds(device, 5, multiply);
}

}  // namespace
}  // namespace cuda

Peaks measure_cuda_peaks(const CudaOptions& options) {
  const cuda::Device device(options.index, options.portable);
  const Tensor data =
      device.arena().persistent(DType::bf16, {cuda::kMatrices * cuda::kSide, cuda::kSide});
  cuda::fill_with_bell_curve(device, data);
  Peaks peaks{.bytes_per_second = cuda::read_rate(device, data)};
  if (void* cublas = cuda::open_cublas()) {
    peaks.flops_per_second = cuda::product_rate(device, cublas, data);
    peaks.flops_source = "cuBLAS";
  }
  return peaks;
}

void set_cuda_profiling(bool on) {
  cuda::check(on ? cudaProfilerStart() : cudaProfilerStop(), "signal the profiler");
}

}  // namespace nybble
