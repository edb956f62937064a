// SwiGLU and its gradient, eight elements a thread.

#include "backend/cuda/activation.cuh"
#include "backend/cuda/kernels.h"

namespace nybble::cuda {

void swiglu(const Device& device, const Tensor& gate, const Tensor& up, const Tensor& y) {
  const bf16* gates = activations(gate);
  const bf16* ups = activations(up);
  bf16* out = activations(y);
  for_each_pack(device, flat(y), [=] __device__(Place at) {
    store(out + at.index, at.count,
          swiglu(load(gates + at.index, at.count), load(ups + at.index, at.count)));
  });
}

void swiglu_gradient(const Device& device, const Tensor& gate, const Tensor& up, const Tensor& dy,
                     const Tensor& dgate, const Tensor& dup) {
  const bf16* gates = activations(gate);
  const bf16* ups = activations(up);
  const bf16* gradients = activations(dy);
  bf16* dgates = activations(dgate);
  bf16* dups = activations(dup);
  for_each_pack(device, flat(dy), [=] __device__(Place at) {
    const Pack g = load(gates + at.index, at.count);
    const Pack u = load(ups + at.index, at.count);
    const Pack d = load(gradients + at.index, at.count);
    const Pack s = make_pack([&](int i) { return quick_sigmoid(g[i]); });
    store(dgates + at.index, at.count,
          make_pack([&](int i) { return d[i] * u[i] * s[i] * (1 + g[i] * (1 - s[i])); }));
    store(dups + at.index, at.count, make_pack([&](int i) { return d[i] * g[i] * s[i]; }));
  });
}

}  // namespace nybble::cuda
