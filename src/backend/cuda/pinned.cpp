#include "backend/cuda/pinned.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <thread>

#include "backend/cuda/device.h"
#include "core/error.h"
#include "core/host_memory.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kPage = 4096;

/// The driver would make and clear the pages on one thread, which is most of the cost of pinning.
void touch_pages(std::byte* block, int64_t bytes) {
  const int64_t pieces = ceil_div(bytes, kHugePage);
  const int64_t count = std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, 16);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int64_t thread = 0; thread < std::min(count, pieces); ++thread) {
    threads.emplace_back([=] {
      for (int64_t piece = thread; piece < pieces; piece += count) {
        const int64_t end = std::min((piece + 1) * kHugePage, bytes);
        for (int64_t offset = piece * kHugePage; offset < end; offset += kPage) {
          block[offset] = std::byte{0};
        }
      }
    });
  }
}

/// Large blocks are huge pages of our own, which the driver only has to lock.
class PinnedBlocks {
 public:
  explicit PinnedBlocks(int index) : index_(index) {}

  void* allocate(int64_t bytes) {
    check(cudaSetDevice(index_), "select the GPU");
    if (bytes >= kHugePage) {
      if (bytes > available_host_bytes()) {
        return nullptr;
      }
      if (void* block = map_and_lock(ceil_div(bytes, kHugePage) * kHugePage)) {
        return block;
      }
    }
    void* block = nullptr;
    if (cudaMallocHost(&block, bytes) != cudaSuccess) {
      cudaGetLastError();
      return nullptr;
    }
    return block;
  }

  void release(void* block) {
    cudaSetDevice(index_);
    const auto mapping = mapped_.extract(block);
    if (mapping.empty()) {
      cudaFreeHost(block);
      return;
    }
    cudaDeviceSynchronize();
    cudaHostUnregister(block);
    munmap(block, mapping.mapped());
  }

 private:
  void* map_and_lock(int64_t bytes) {
    int same_addresses = 0;
    cudaDeviceGetAttribute(&same_addresses, cudaDevAttrCanUseHostPointerForRegisteredMem, index_);
    void* block = same_addresses == 0 ? MAP_FAILED
                                      : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) {
      return nullptr;
    }
    madvise(block, bytes, MADV_HUGEPAGE);
    madvise(block, bytes, MADV_DONTFORK);  // or starting a worker would copy it all
    touch_pages(static_cast<std::byte*>(block), bytes);
    if (cudaHostRegister(block, bytes, cudaHostRegisterMapped) != cudaSuccess) {
      cudaGetLastError();
      munmap(block, bytes);
      return nullptr;
    }
    mapped_[block] = bytes;
    return block;
  }

  int index_;
  std::map<void*, int64_t> mapped_;
};

}  // namespace

Arena::Allocator pinned_allocator(int index) {
  const auto blocks = std::make_shared<PinnedBlocks>(index);
  return {
      .device = "the host",
      .allocate = [blocks](size_t bytes) { return blocks->allocate(static_cast<int64_t>(bytes)); },
      .release = [blocks](void* block) { blocks->release(block); }};
}

}  // namespace nybble::cuda
