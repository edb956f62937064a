#include "core/arena.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/error.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>  // its macros do nothing without the sanitizer
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#endif

namespace nybble {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

/// Eight classes to each power of two, so that at most an eighth of a block is wasted.
int64_t size_class(int64_t bytes) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  const int64_t step = std::max<int64_t>(power / 8, 256);
  return std::max<int64_t>(ceil_div(bytes, step), 1) * step;
}

}  // namespace

class Arena::Pool {
 public:
  explicit Pool(Allocator allocator) : allocator_(std::move(allocator)) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { release_idle(); }

  std::byte* take(int64_t bytes, bool recycled) {
    const std::scoped_lock lock(mutex_);
    void* block = recycled ? take_idle(bytes) : nullptr;
    if (block == nullptr) {
      block = allocate(bytes);
    }
    live_ += bytes;
    peak_ = std::max(peak_, live_);
    return static_cast<std::byte*>(block);
  }

  void give(void* block, int64_t bytes, bool recycled) {
    const std::scoped_lock lock(mutex_);
    live_ -= bytes;
    if (recycled) {
      limit_access(block, bytes, 0);
      idle_[bytes].push_back(block);
      idle_bytes_ += bytes;
    } else {
      allocator_.release(block);
    }
  }

 private:
  friend class Arena;

  /// AddressSanitizer would take all of a recycled block to be in use, always.
  void limit_access(const void* block, int64_t bytes, int64_t used) const {
    if (on_host_) {
      ASAN_POISON_MEMORY_REGION(block, bytes);
      ASAN_UNPOISON_MEMORY_REGION(block, used);
    }
  }

  void* take_idle(int64_t bytes) {
    std::vector<void*>& blocks = idle_[bytes];
    if (blocks.empty()) {
      return nullptr;
    }
    void* block = blocks.back();
    blocks.pop_back();
    idle_bytes_ -= bytes;
    return block;
  }

  void* allocate(int64_t bytes) {
    // Batches of ever different sizes would otherwise fill every class.
    if (idle_bytes_ > 2 * peak_ + 256 * kMiB) {
      release_idle();
    }
    void* block = allocator_.allocate(bytes);
    if (block == nullptr) {
      release_idle();
      block = allocator_.allocate(bytes);
    }
    require(block != nullptr, "out of memory on ", allocator_.device, ": ", ceil_div(bytes, kMiB),
            " MiB more are needed, with ", live_ / kMiB, " MiB in use");
    return block;
  }

  void release_idle() {
    for (const auto& [bytes, blocks] : idle_) {
      std::ranges::for_each(blocks, allocator_.release);
    }
    idle_.clear();
    idle_bytes_ = 0;
  }

  Allocator allocator_;
  bool on_host_ = allocator_.device == "cpu";
  std::mutex mutex_;
  std::unordered_map<int64_t, std::vector<void*>> idle_;
  int64_t idle_bytes_ = 0;
  int64_t live_ = 0;
  int64_t peak_ = 0;
};

Arena::Arena(Allocator allocator) : pool_(std::make_shared<Pool>(std::move(allocator))) {}

Tensor Arena::temporary(DType dtype, Shape shape) const {
  const int64_t used = shape.size() * size_of(dtype);
  const int64_t bytes = size_class(used);
  std::byte* taken = pool_->take(bytes, true);
  pool_->limit_access(taken, bytes, used);
  auto give_back = [pool = pool_, bytes](std::byte* block) { pool->give(block, bytes, true); };
  return {{taken, std::move(give_back)}, dtype, shape};
}

Tensor Arena::persistent(DType dtype, Shape shape) const {
  return {persistent_bytes(shape.size() * size_of(dtype)), dtype, shape};
}

std::shared_ptr<std::byte> Arena::persistent_bytes(int64_t bytes) const {
  bytes = std::max<int64_t>(bytes, 1);
  auto give_back = [pool = pool_, bytes](std::byte* block) { pool->give(block, bytes, false); };
  return {pool_->take(bytes, false), std::move(give_back)};
}

int64_t Arena::live_bytes() const {
  const std::scoped_lock lock(pool_->mutex_);
  return pool_->live_;
}

int64_t Arena::peak_bytes() const {
  const std::scoped_lock lock(pool_->mutex_);
  return pool_->peak_;
}

void Arena::reset_peak() const {
  const std::scoped_lock lock(pool_->mutex_);
  pool_->peak_ = pool_->live_;
}

void Arena::trim() const {
  const std::scoped_lock lock(pool_->mutex_);
  pool_->release_idle();
}

}  // namespace nybble
