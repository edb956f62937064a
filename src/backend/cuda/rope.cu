// Rotary position embedding, a thread an angle or a pair.

#include "backend/cuda/kernels.h"
#include "backend/cuda/launch.cuh"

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
  const bf16* in = activations(x);
  const float* table = angles.data<float>();
  bf16* out = activations(y);
  const int64_t pairs = angles.cols() / 2;
  const int64_t heads = x.cols() / rotation.head_dim;
  if (2 * pairs < rotation.head_dim) {
    device.copy(in, out, x.bytes());
  }
  for_each(device, x.rows() * heads * pairs, [=] __device__(int64_t index) {
    const int64_t head = index / pairs;  // among all tokens' heads
    const int64_t pair = index % pairs;
    const float* angle = table + head / heads * 2 * pairs + pair;
    const float cosine = angle[0];
    const float sine = rotation.inverse ? -angle[pairs] : angle[pairs];
    const int64_t first =
        head * rotation.head_dim + rotation.offset + (rotation.interleaved ? 2 * pair : pair);
    const int64_t second = first + (rotation.interleaved ? 1 : pairs);
    const float a = in[first];
    const float b = in[second];
    out[first] = a * cosine - b * sine;
    out[second] = b * cosine + a * sine;
  });
}

}  // namespace nybble::cuda
