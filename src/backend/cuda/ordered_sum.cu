// The ranks' terms of a sum, eight elements a thread, each read once.

#include "backend/cuda/ordered_sum.h"
#include "backend/cuda/pack.cuh"

namespace nybble::cuda {
namespace {

template <typename T>
struct Terms {
  const T* data[kMostOrderedTerms];
  int count;
};

template <typename T>
void add_terms(const Device& device, std::span<const Tensor> tensors, const Tensor& y) {
  Terms<T> terms{.count = static_cast<int>(tensors.size())};
  for (int term = 0; term < terms.count; ++term) {
    terms.data[term] = tensors[term].data<T>();
  }
  T* out = y.data<T>();
  for_each_pack(device, flat(y), [=] __device__(Place at) {
    Pack sum = load(terms.data[0] + at.index, at.count);
#pragma unroll
    for (int term = 1; term < kMostOrderedTerms; ++term) {
      if (term < terms.count) {
        sum = sum + load(terms.data[term] + at.index, at.count);
      }
    }
    store(out + at.index, at.count, sum);
  });
}

}  // namespace

void add_in_order(const Device& device, std::span<const Tensor> terms, const Tensor& y) {
  if (y.dtype() == DType::f32) {
    add_terms<float>(device, terms, y);
  } else {
    add_terms<bf16>(device, terms, y);
  }
}

}  // namespace nybble::cuda
