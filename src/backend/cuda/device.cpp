#include "backend/cuda/device.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/error.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kStagingBytes = int64_t{4} << 20;
constexpr int64_t kStagingAlignment = 256;
constexpr int64_t kLandingBytes = int64_t{64} << 10;

Arena::Allocator device_allocator(int index) {
  const auto allocate = [index](size_t bytes) -> void* {
    check(cudaSetDevice(index), "select the GPU");
    void* block = nullptr;
    const cudaError_t status = cudaMalloc(&block, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // or the next launch would report it
      return nullptr;
    }
    check(status, "allocate memory");
    return block;
  };
  // cudaFree waits for the kernels that may still use the block.
  const auto release = [index](void* block) {
    cudaSetDevice(index);
    cudaFree(block);
  };
  return {.device = "cuda", .allocate = allocate, .release = release};
}

void* pinned_memory(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "pin host memory");
  return memory;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) [[unlikely]] {
    cudaGetLastError();
    fail("CUDA failed to ", action, ": ", cudaGetErrorString(status));
  }
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event(event);
}

Device::Device(int index, bool portable, bool early_starts)
    : index_(index),
      portable_(portable),
      early_starts_(early_starts),
      arena_(device_allocator(index)) {
  make_current();
  check(cudaGetDeviceProperties(&properties_, index), "describe the GPU");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  stream_.reset(stream);
  landing_.reset(pinned_memory(kLandingBytes));
  for (Staging& staging : staging_) {
    staging.memory.reset(pinned_memory(kStagingBytes));
    staging.drained = make_event();
  }
}

Device::~Device() {
  cudaSetDevice(index_);
  cudaStreamSynchronize(stream());
}

void Device::make_current() const {
  check(cudaSetDevice(index_), "select the GPU");
}

std::string Device::description() const {
  return str("cuda (", properties_.name, ", sm_", properties_.major, properties_.minor,
             hopper() ? "" : ", portable kernels", ")");
}

int64_t Device::free_bytes() const {
  arena_.trim();
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure free memory");
  return static_cast<int64_t>(free);
}

void Device::write(const void* host, void* to, int64_t bytes) {
  require(capture_arena_ == nullptr, "a repeatable pass cannot write from the host");
  for (int64_t done = 0; done < bytes;) {
    if (staged_bytes_ == kStagingBytes) {
      advance_staging();
    }
    const int64_t piece = std::min(bytes - done, kStagingBytes - staged_bytes_);
    auto* pinned = static_cast<std::byte*>(staging_[current_staging_].memory.get()) + staged_bytes_;
    std::memcpy(pinned, static_cast<const std::byte*>(host) + done, piece);
    check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, pinned, piece, cudaMemcpyDefault,
                          stream()),
          "copy to the GPU");
    staged_bytes_ += ceil_div(piece, kStagingAlignment) * kStagingAlignment;
    done += piece;
  }
}

void Device::advance_staging() {
  check(cudaEventRecord(staging_[current_staging_].drained.get(), stream()), "record an event");
  current_staging_ = (current_staging_ + 1) % staging_.size();
  check(cudaEventSynchronize(staging_[current_staging_].drained.get()), "finish a copy");
  staged_bytes_ = 0;
}

void Device::read(const void* from, void* host, int64_t bytes) const {
  require(capture_arena_ == nullptr, "a repeatable pass cannot read to the host");
  if (bytes == 0) {
    synchronize();
    return;
  }
  void* to = bytes <= kLandingBytes ? landing_.get() : host;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copy from the GPU");
  synchronize();
  if (to != host) {
    std::memcpy(host, to, bytes);
  }
}

std::function<void(void*)> Device::start_read(const void* from, int64_t bytes) {
  require(capture_arena_ == nullptr, "a repeatable pass cannot read to the host");
  auto free = std::ranges::find_if(landings_, [&](const auto& landing) {
    return landing.use_count() == 1 && landing->bytes >= bytes;
  });
  if (free == landings_.end()) {
    auto added = std::make_shared<Landing>();
    added->bytes = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kLandingBytes)));
    added->memory.reset(pinned_memory(added->bytes));
    added->landed = make_event();
    free = landings_.insert(free, std::move(added));
  }
  const std::shared_ptr<const Landing> landing = *free;
  if (bytes > 0) {
    check(cudaMemcpyAsync(landing->memory.get(), from, bytes, cudaMemcpyDefault, stream()),
          "copy from the GPU");
  }
  check(cudaEventRecord(landing->landed.get(), stream()), "record an event");
  return [landing, bytes](void* host) {
    check(cudaEventSynchronize(landing->landed.get()), "finish its work");
    std::copy_n(static_cast<const std::byte*>(landing->memory.get()), bytes,
                static_cast<std::byte*>(host));
  };
}

void Device::copy(const void* from, void* to, int64_t bytes) const {
  if (bytes > 0 && from != to) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copy on the GPU");
  }
}

void Device::zero(const Tensor& tensor) const {
  if (tensor.bytes() > 0) {
    check(cudaMemsetAsync(tensor.data(), 0, tensor.bytes(), stream()), "clear memory");
  }
}

void Device::synchronize() const {
  check(cudaStreamSynchronize(stream()), "finish its work");
}

}  // namespace nybble::cuda
