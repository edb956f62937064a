#pragma once

// What a device can do at best, measured without the kernels of backend.h.

#include <string>

namespace nybble {

struct CpuOptions;
struct CudaOptions;
struct DeviceOptions;
class Backend;

struct Peaks {
  double bytes_per_second = 0;  ///< reading far more than the caches hold
  double flops_per_second = 0;  ///< in bf16 products; zero if there was no way to measure it
  std::string flops_source;     ///< for people: "cuBLAS", "AMX"
};

/// Of the device that `backend` was opened on, with these options. Takes a fraction of a second.
Peaks measure_peaks(const Backend& backend, const DeviceOptions& options);

/// Starts or stops a GPU profiler that is attached and waits to be told.
void set_profiling(const Backend& backend, bool on);

// Each back end's part.

Peaks measure_cpu_peaks(const CpuOptions& options);
Peaks measure_cuda_peaks(const CudaOptions& options);
void set_cuda_profiling(bool on);

}  // namespace nybble
