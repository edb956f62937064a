#pragma once

// Weights, which the CPU reads where they lie.

#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/support.h"

namespace nybble::cpu {

/// Aligned, to keep what every thread reads off the cache line of its changing reference count.
class alignas(64) CpuWeight final : public Weight {
 public:
  explicit CpuWeight(std::vector<HostMatrix> matrices, bool borrowed = false)
      : Weight(std::ssize(matrices), matrices.front().shape),
        matrices_(std::move(matrices)),
        borrowed_(borrowed) {}

  /// For Link::lodge. The matrices give only encodings and shapes.
  CpuWeight(std::vector<HostMatrix> matrices, Tensor room) : CpuWeight(std::move(matrices), true) {
    room_ = std::move(room);
    for (int64_t index = 0; index < std::ssize(matrices_); ++index) {
      move(index, 0, 1);
    }
  }

  const Tensor& room() const { return room_; }

  /// Says which row of the room holds a matrix's codes, and then its scales.
  void move(int64_t index, int64_t place, float global_scale) {
    HostMatrix& matrix = matrices_[index];
    matrix.data = room_.row_range(place, 1).data<std::byte>();
    matrix.block_scales = reinterpret_cast<const uint8_t*>(matrix.data + matrix.data_bytes());
    matrix.global_scale = global_scale;
  }

  const HostMatrix& matrix(int64_t index) const { return matrices_[index]; }

  int64_t bytes() const override {
    int64_t total = 0;
    for (const HostMatrix& matrix : matrices_) {
      total += matrix.data_bytes() + matrix.scale_bytes();
    }
    return borrowed_ ? 0 : total;
  }

 private:
  std::vector<HostMatrix> matrices_;
  bool borrowed_;  ///< another weight counts the bytes
  Tensor room_;
};

const CpuWeight& cpu_weight(const Weight& weight);

/// In NVFP4, `cols` starts at a block's edge.
Matrix submatrix(const Matrix& w, Range rows, Range cols);
Matrix submatrix(const HostMatrix& w, Range rows, Range cols);

}  // namespace nybble::cpu
