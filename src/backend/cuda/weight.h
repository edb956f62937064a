#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/device.h"

namespace nybble::cuda {

/// What NVFP4, as nvfp4.cuh decodes it, must be multiplied by, beside its global scale.
constexpr float kNvfp4Correction = 0x1p7F;

/// One matrix on the device: row-major bf16, or NVFP4 in the very bytes of its file or in tiles.
struct DeviceMatrix {
  const uint8_t* data = nullptr;
  const uint8_t* block_scales = nullptr;  ///< null for bf16 and for tiles
  float global_scale = 1;
  int place = 0;  ///< in a table: how many matrices lie before it in memory
};

/// How a kernel finds the matrices of a weight.
struct MatrixStack {
  const DeviceMatrix* table = nullptr;  ///< null when the matrices are evenly spaced
  DeviceMatrix first;                   ///< without a table; only a lone matrix may be NVFP4
  int count = 0;
  int rows = 0;
  int cols = 0;

  constexpr DeviceMatrix operator[](int index) const {
    if (table != nullptr) {
      return table[index];
    }
    return {first.data + int64_t{index} * rows * cols * 2, first.block_scales, first.global_scale};
  }
};

/// What a matrix takes on the device.
int64_t device_bytes(const HostMatrix& matrix);

class DeviceWeight final : public Weight {
 public:
  /// Uploads the matrices into one allocation, rounding f32 and f16 to bf16. Those in bf16 or NVFP4
  /// may lie in device memory.
  DeviceWeight(Device& device, std::span<const HostMatrix> matrices);
  DeviceWeight(const Tensor& stacked, int64_t matrices);
  /// A table of some of `whole`'s matrices. The stack's `first` stays that of the whole.
  DeviceWeight(Device& device, std::shared_ptr<const Weight> whole,
               std::span<const int32_t> chosen);
  /// For Link::lodge. A stack is a table of the room's rows.
  DeviceWeight(Device& device, std::span<const Encoding> encodings, Shape shape,
               const Tensor& room);

  /// `weight` must come from a CUDA back end.
  static const DeviceWeight& from(const Weight& weight);

  int64_t bytes() const override { return bytes_; }
  const MatrixStack& stack() const { return stack_; }
  bool has_nvfp4() const { return has_nvfp4_; }
  bool has_bf16() const { return has_bf16_; }
  /// Whether all matrices are NVFP4 as in hopper/tiling.h, end to end. Only Hopper's kernels read
  /// it.
  bool tiled() const { return tiled_; }
  bool frozen() const { return !whole().viewed_; }
  /// The weight whose memory it lies in: itself, unless it is a choice of another's matrices.
  const DeviceWeight& whole() const { return whole_ ? from(*whole_).whole() : *this; }

  // A lodged weight's matrices come and go.

  const Tensor& room() const { return room_; }
  /// Writes one of its matrices into `row` as the kernels read it, and returns its global scale.
  float lay_out(Device& device, const HostMatrix& matrix, const Tensor& row) const;
  /// Says which row of the room holds a matrix. Kernels learn it from `send_table`.
  void move(int index, int place, float global_scale);
  void send_table(Device& device) const;

 private:
  /// Frozen matrices that lie end to end in `room`.
  DeviceWeight(const Tensor& room, Shape shape);

  std::shared_ptr<std::byte> uploaded_;
  Tensor viewed_;
  std::shared_ptr<const Weight> whole_;
  int64_t bytes_ = 0;
  MatrixStack stack_;
  bool has_nvfp4_ = false;
  bool has_bf16_ = false;
  bool tiled_ = false;
  Tensor room_;
  std::vector<Encoding> encodings_;
  std::vector<DeviceMatrix> table_;
};

}  // namespace nybble::cuda
