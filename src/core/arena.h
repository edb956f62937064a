#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "core/tensor.h"

namespace nybble {

/// Hands out one device's memory, recycles it, and records how much is in use.
/// Tensors may outlive the arena, and may be released from any thread.
class Arena {
 public:
  struct Allocator {
    std::string device;                           ///< for messages
    std::function<void*(size_t bytes)> allocate;  ///< 64-byte aligned; null when memory is short
    std::function<void(void* block)> release;
  };

  explicit Arena(Allocator allocator);

  /// Uninitialized memory for a step's work: rounded up to a size class, and recycled.
  Tensor temporary(DType dtype, Shape shape) const;

  /// Uninitialized memory that stays (weights, caches): exactly sized, and never recycled.
  Tensor persistent(DType dtype, Shape shape) const;
  std::shared_ptr<std::byte> persistent_bytes(int64_t bytes) const;

  int64_t live_bytes() const;
  int64_t peak_bytes() const;
  void reset_peak() const;

  /// Returns recycled blocks to the device.
  void trim() const;

 private:
  class Pool;
  std::shared_ptr<Pool> pool_;
};

}  // namespace nybble
