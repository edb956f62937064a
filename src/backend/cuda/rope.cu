// Rotary position embedding, a thread an angle or eight elements.

#include "backend/cuda/kernels.h"
#include "backend/cuda/rotor.cuh"

namespace nybble::cuda {

void rope_angles(const Device& device, const Tensor& positions, const Tensor& frequencies,
                 float magnitude, const Tensor& angles) {
  const int* places = positions.data<int>();
  const float* rates = frequencies.data<float>();
  float* out = angles.data<float>();
  const int64_t pairs = frequencies.size();
  for_each(device, positions.size() * pairs, [=] __device__(int64_t index) {
    const int64_t token = index / pairs;
    const int64_t pair = index % pairs;
    float sine = 0;
    float cosine = 0;
    sincosf(__fmul_rn(static_cast<float>(places[token]), rates[pair]), &sine, &cosine);
    out[2 * token * pairs + pair] = cosine * magnitude;
    out[(2 * token + 1) * pairs + pair] = sine * magnitude;
  });
}

void rope(const Device& device, const Tensor& x, const Tensor& angles, const Rotation& rotation,
          const Tensor& y) {
  if (x.size() == 0) {
    return;
  }
  const bf16* in = activations(x);
  bf16* out = activations(y);
  const Shape heads = x.with_cols(rotation.head_dim).shape();
  const Rotor rotor(angles, heads.rows, rotation);
  for_each_pack(device, heads, [=] __device__(Place at) {
    const bf16* head = in + at.row * heads.cols;
    store(out + at.index, at.count, rotor.rotate(head, at.row, static_cast<int>(at.col), at.count));
  });
}

}  // namespace nybble::cuda
