#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "core/arena.h"
#include "core/tensor.h"

namespace nybble::cuda {

/// Throws unless `status` is success. `action` completes "CUDA failed to ...".
void check(cudaError_t status, const char* action);

template <auto kRelease>
struct Releaser {
  void operator()(auto* handle) const { kRelease(handle); }
};

/// A CUDA handle, and the function that releases it.
template <typename Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<kRelease>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;

/// An event of the current GPU, which orders work and does not time it.
Event make_event();

/// One GPU: its limits, its memory, and the one stream that orders all work on it.
class Device {
 public:
  Device(int index, bool portable, bool early_starts = true);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  /// Directs the calling thread's CUDA calls to this GPU.
  void make_current() const;

  int index() const { return index_; }
  /// Whether its memory is the host's.
  bool integrated() const { return properties_.integrated != 0; }
  std::string description() const;
  /// Whether the kernels in hopper/ are to be used.
  bool hopper() const { return properties_.major == 9 && !portable_; }
  bool early_starts() const { return hopper() && early_starts_; }
  int multiprocessors() const { return properties_.multiProcessorCount; }
  /// The most shared memory that one block may have.
  int shared_bytes() const { return static_cast<int>(properties_.sharedMemPerBlockOptin); }
  cudaStream_t stream() const { return stream_.get(); }
  const Arena& arena() const { return capture_arena_ != nullptr ? *capture_arena_ : arena_; }
  /// While a graph is being captured, its temporaries come from an arena of its own. Null ends
  /// that.
  void set_capture_arena(const Arena* arena) { capture_arena_ = arena; }
  int64_t free_bytes() const;

  /// A product lets later kernels start only once all earlier ones have ended. So expert offsets
  /// that were sorted before some product may be read by the next without waiting.
  void note_sort(const int* offsets) const { sorted_ = {.offsets = offsets}; }
  void note_product(const int* offsets) const {
    sorted_ = {.offsets = offsets != nullptr ? offsets : sorted_.offsets, .settled = true};
  }
  bool settled(const int* offsets) const { return sorted_.settled && sorted_.offsets == offsets; }

  /// Copies through pinned memory, and waits only if all of that is still in flight.
  void write(const void* host, void* to, int64_t bytes);
  void read(const void* from, void* host, int64_t bytes) const;
  std::function<void(void*)> start_read(const void* from, int64_t bytes);
  void copy(const void* from, void* to, int64_t bytes) const;
  void zero(const Tensor& tensor) const;
  void synchronize() const;

  /// Room for `count` values of any type. It may be dropped as soon as its kernels are queued,
  /// because whatever reuses it runs later on the same stream.
  template <typename T>
  Tensor scratch(int64_t count) const {
    return arena().temporary(DType::i32, {1, ceil_div(count * int64_t{sizeof(T)}, 4)});
  }

 private:
  /// Pinned memory that writes fill from the front.
  struct Staging {
    Owned<void*, cudaFreeHost> memory;
    Event drained;
  };

  /// Pinned memory for a read that has been started.
  struct Landing {
    Owned<void*, cudaFreeHost> memory;
    Event landed;
    int64_t bytes = 0;
  };

  struct Sorted {
    const int* offsets = nullptr;
    bool settled = false;
  };

  void advance_staging();

  int index_;
  bool portable_;
  bool early_starts_;
  mutable Sorted sorted_;
  cudaDeviceProp properties_{};
  Arena arena_;
  const Arena* capture_arena_ = nullptr;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<void*, cudaFreeHost> landing_;              ///< pinned memory for small reads
  std::vector<std::shared_ptr<Landing>> landings_;  ///< one that nothing else holds is free
  std::array<Staging, 4> staging_;
  size_t current_staging_ = 0;
  int64_t staged_bytes_ = 0;
};

}  // namespace nybble::cuda
