#include "backend/devices.h"

namespace nybble {

std::optional<std::string> gpu_obstacle() {
#ifdef NYBBLE_WITH_CUDA
  return cuda_obstacle();
#else
  return "nybble was built without CUDA; reinstall it with NYBBLE_CUDA=ON in the environment";
#endif
}

std::shared_ptr<Backend> open_backend(const DeviceOptions& options) {
  const std::string& device = options.device;
  require(device == "auto" || device == "cpu" || device == "cuda", "unknown device '", device,
          "': choose auto, cpu or cuda");
  const bool checking = options.activations == DType::f32;
  if (device == "cuda") {
    require(!checking, "f32 activations are the CPU's checking mode: use bf16 on cuda");
    if (const auto obstacle = gpu_obstacle()) {
      fail("cannot use cuda: ", *obstacle);
    }
  }
#ifdef NYBBLE_WITH_CUDA
  if (device != "cpu" && !checking && !gpu_obstacle()) {
    return make_cuda_backend(options.cuda);
  }
#endif
  return make_cpu_backend(options.cpu);
}

}  // namespace nybble
