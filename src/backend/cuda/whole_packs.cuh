#pragma once

// A pack's load checks its address, and that branch keeps a thread's loads from being in flight
// together. So kernels that are bound by latency have a second form, for rows of whole packs.

#include <algorithm>
#include <initializer_list>

#include "backend/cuda/pack.cuh"

namespace nybble::cuda {

/// Whether every pack of these tensors, where present, is full and aligned.
inline bool have_whole_packs(std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(tensors, [](const Tensor& tensor) {
    return tensor.cols() % kPack == 0 && reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
  });
}

/// load_raw and store_raw, with no checks if `kWhole`.
template <bool kWhole>
struct Packs {
  template <typename T>
  __device__ static RawPack<T> load(const T* from, int count) {
    if constexpr (kWhole) {
      uint4 words[RawPack<T>::kWords];
#pragma unroll
      for (int i = 0; i < RawPack<T>::kWords; ++i) {
        words[i] = reinterpret_cast<const uint4*>(from)[i];
      }
      RawPack<T> raw;
      memcpy(&raw, words, sizeof(raw));
      return raw;
    } else {
      return load_raw(from, count);
    }
  }

  __device__ static void store(bf16* to, int count, const RawPack<bf16>& raw) {
    if constexpr (kWhole) {
      uint4 word;
      memcpy(&word, &raw, sizeof(word));
      *reinterpret_cast<uint4*>(to) = word;
    } else {
      store_raw(to, count, raw);
    }
  }
};

}  // namespace nybble::cuda
