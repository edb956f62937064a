#pragma once

// What a device can do at best, measured without the kernels of backend.h.

#include <string>

namespace nybble {

struct CpuOptions;
struct CudaOptions;

struct Peaks {
  double bytes_per_second = 0;  ///< reading far more than the caches hold
  double flops_per_second = 0;  ///< in bf16 products; zero if there was no way to measure it
  std::string flops_source;     ///< for people: "cuBLAS", "AMX"
};

/// Each takes a fraction of a second.
Peaks measure_cpu_peaks(const CpuOptions& options);
Peaks measure_cuda_peaks(const CudaOptions& options);

/// Starts or stops a CUDA profiler that is attached and waits to be told.
void set_cuda_profiling(bool on);

}  // namespace nybble
