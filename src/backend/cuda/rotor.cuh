#pragma once

#include "backend/arguments.h"
#include "backend/cuda/pack.cuh"

namespace nybble::cuda {

/// Rotary position embedding of rows that are heads, each token having equally many.
class Rotor {
 public:
  Rotor() = default;
  Rotor(const Tensor& angles, int64_t all_heads, const Rotation& rotation)
      : table_(angles.data<float>()),
        heads_(all_heads / angles.rows()),
        pairs_(static_cast<int>(angles.cols() / 2)),
        offset_(static_cast<int>(rotation.offset)),
        interleaved_(rotation.interleaved),
        inverse_(rotation.inverse) {}

  __device__ explicit operator bool() const { return pairs_ > 0; }

  /// A pack of the head in row `row`, whose first element is at `head`. It has no branches, so that
  /// all of its loads are in flight together.
  __device__ Pack rotate(const bf16* head, int64_t row, int col, int count) const {
    const float* cosines = table_ + row / heads_ * 2 * pairs_;
    const float* sines = cosines + pairs_;
    const int distance = interleaved_ ? 1 : pairs_;
    const Pack own = load(head + col, count);
    return make_pack([&](int i) {
      const int wanted = col + i - offset_;
      const int place = min(max(wanted, 0), 2 * pairs_ - 1);
      const bool second = interleaved_ ? place % 2 == 1 : place >= pairs_;
      const int pair = interleaved_ ? place / 2 : place - (second ? pairs_ : 0);
      const float partner = head[offset_ + place + (second ? -distance : distance)];
      const float sine = second != inverse_ ? sines[pair] : -sines[pair];
      const float turned = fmaf(own[i], cosines[pair], partner * sine);
      return place == wanted ? turned : own[i];
    });
  }

 private:
  const float* table_ = nullptr;
  int64_t heads_ = 1;
  int pairs_ = 0;
  int offset_ = 0;
  bool interleaved_ = false;
  bool inverse_ = false;
};

}  // namespace nybble::cuda
