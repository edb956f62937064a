#include "backend/peaks.h"

#include "backend/devices.h"

namespace nybble {

Peaks measure_peaks([[maybe_unused]] const Backend& backend,
                    [[maybe_unused]] const DeviceOptions& options) {
#ifdef NYBBLE_WITH_CUDA
  if (backend.device() == "cuda") {
    return measure_cuda_peaks(options.cuda);
  }
#endif
  return measure_cpu_peaks(options.cpu);
}

void set_profiling([[maybe_unused]] const Backend& backend, [[maybe_unused]] bool on) {
#ifdef NYBBLE_WITH_CUDA
  if (backend.device() == "cuda") {
    set_cuda_profiling(on);
  }
#endif
}

}  // namespace nybble
