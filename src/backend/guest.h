#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "backend/backend.h"

namespace nybble {

/// Lets another library's kernels, NCCL's, run among a GPU back end's.
class GpuGuest {
 public:
  /// Queues kernels on a cudaStream_t.
  using Work = std::function<void(void* stream)>;

  struct Progress {
    int64_t finished = 0;
    bool running = false;  ///< the GPU has reached some work, and not finished it
  };

  GpuGuest() = default;
  GpuGuest(const GpuGuest&) = delete;
  GpuGuest& operator=(const GpuGuest&) = delete;
  virtual ~GpuGuest() = default;

  /// Directs the calling thread's CUDA calls to the GPU.
  virtual void make_current() const = 0;
  /// The same in all processes that use this GPU, and in no others.
  virtual std::string identity() const = 0;

  /// The work follows the back end's earlier calls. Its later ones follow the work: at once, or if
  /// it runs `beside` them, from when the returned function is called.
  virtual std::function<void()> queue(const Work& work, bool beside) = 0;
  /// What Transport::add_in_order gives.
  virtual Tensor add_in_order(std::span<const Tensor> terms) = 0;
  /// Any thread may ask. Work in a replayed graph is not counted.
  virtual Progress progress() = 0;
};

/// The back end must be a GPU's, and outlive the guest.
std::unique_ptr<GpuGuest> make_gpu_guest(Backend& backend);

/// The GPUs that this process can see.
int gpu_count();

}  // namespace nybble
