#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/tensor.h"

namespace nybble {

enum class Encoding : uint8_t { f32, f16, bf16, nvfp4 };

/// The weights that share one E4M3 scale, along a row.
constexpr int64_t kNvfp4Block = 16;

/// A weight matrix [out, in] as a file stores it: row-major, in host memory, at any alignment.
/// In NVFP4 an element is code * block scale * global scale, and an even column's E2M1 code is the
/// low nibble of its byte.
struct HostMatrix {
  Encoding encoding = Encoding::f32;
  Shape shape;
  const std::byte* data = nullptr;
  const uint8_t* block_scales = nullptr;  ///< NVFP4 only: E4M3 [rows, cols / 16]
  float global_scale = 1;                 ///< 1 unless NVFP4
  std::shared_ptr<const void> owner;      ///< keeps both pointers valid

  int64_t data_bytes() const {
    if (encoding == Encoding::nvfp4) {
      return shape.size() / 2;
    }
    return shape.size() * (encoding == Encoding::f32 ? 4 : 2);
  }

  int64_t scale_bytes() const {
    return encoding == Encoding::nvfp4 ? shape.size() / kNvfp4Block : 0;
  }
};

}  // namespace nybble
