#pragma once

// Eight neighbouring elements a thread. They move 16 bytes at a time where the address allows, and
// one by one elsewhere; the arithmetic is the same either way.

#include "backend/cuda/launch.cuh"

namespace nybble::cuda {

constexpr int kPack = 8;

struct Pack {
  float values[kPack];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

/// The pack of element(0), element(1) and so on.
template <typename Element>
__device__ Pack make_pack(const Element& element) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    pack[i] = element(i);
  }
  return pack;
}

/// Never fused with a product, so it rounds alike in every kernel.
__device__ inline Pack operator+(const Pack& a, const Pack& b) {
  return make_pack([&](int i) { return __fadd_rn(a[i], b[i]); });
}

/// The larger of `start` and the pack's magnitudes. It skips NaN.
__device__ inline float largest_magnitude(const Pack& pack, float start = 0) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    start = fmaxf(start, fabsf(pack[i]));
  }
  return start;
}

template <typename T>
struct alignas(16) RawPack {
  static constexpr int kInWord = 16 / sizeof(T);
  static constexpr int kWords = kPack / kInWord;
  T values[kPack];
};

__device__ inline bool moves_whole(const void* address, int count) {
  return count >= kPack && reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

/// The first `count` elements, at most eight, and then zeros.
template <typename T>
__device__ RawPack<T> load_raw(const T* from, int count) {
  RawPack<T> raw{};
  if (moves_whole(from, count)) {
#pragma unroll
    for (int i = 0; i < RawPack<T>::kWords; ++i) {
      const uint4 word = reinterpret_cast<const uint4*>(from)[i];
      memcpy(raw.values + i * RawPack<T>::kInWord, &word, 16);
    }
    return raw;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < count) {
      raw.values[i] = from[i];
    }
  }
  return raw;
}

template <typename T>
__device__ void store_raw(T* to, int count, const RawPack<T>& raw) {
  if (moves_whole(to, count)) {
#pragma unroll
    for (int i = 0; i < RawPack<T>::kWords; ++i) {
      uint4 word;
      memcpy(&word, raw.values + i * RawPack<T>::kInWord, 16);
      reinterpret_cast<uint4*>(to)[i] = word;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < count) {
      to[i] = raw.values[i];
    }
  }
}

template <typename T>
__device__ Pack widen_pack(const RawPack<T>& raw) {
  return make_pack([&](int i) { return static_cast<float>(raw.values[i]); });
}

template <typename T>
__device__ RawPack<T> narrow_pack(const Pack& pack) {
  RawPack<T> raw;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    raw.values[i] = static_cast<T>(pack[i]);
  }
  return raw;
}

template <typename T>
__device__ Pack load(const T* from, int count) {
  return widen_pack(load_raw(from, count));
}

template <typename T>
__device__ void store(T* to, int count, const Pack& pack) {
  store_raw(to, count, narrow_pack<T>(pack));
}

/// A tensor that may be f32 or bf16.
class Floats {
 public:
  explicit Floats(const Tensor& tensor)
      : data_(tensor.data()), wide_(tensor.dtype() == DType::f32) {
    require(tensor.dtype() != DType::i32, "expected f32 or bf16 values, but found i32");
  }

  __device__ Pack load(int64_t index, int count) const {
    return wide_ ? cuda::load(static_cast<const float*>(data_) + index, count)
                 : cuda::load(static_cast<const bf16*>(data_) + index, count);
  }

  __device__ void store(int64_t index, int count, const Pack& pack) const {
    if (wide_) {
      cuda::store(static_cast<float*>(data_) + index, count, pack);
    } else {
      cuda::store(static_cast<bf16*>(data_) + index, count, pack);
    }
  }

 private:
  void* data_;
  bool wide_;
};

/// Where a pack lies in a matrix.
struct Place {
  int64_t row;
  int64_t col;
  int64_t index;  ///< row * columns + col
  int count;      ///< fewer than eight at the end of a row
};

template <typename Body>
__global__ void for_each_pack_kernel(Shape shape, Body body) {
  const int64_t packs_in_row = ceil_div(shape.cols, kPack);
  const int64_t pack = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t row = pack / packs_in_row;
  const int64_t col = (pack - row * packs_in_row) * kPack;
  await_inputs_briefly();
  if (row < shape.rows) {
    const auto count = static_cast<int>(min(int64_t{kPack}, shape.cols - col));
    body(Place{row, col, row * shape.cols + col, count});
  }
}

/// Calls body(place) for every pack of a matrix, a thread each.
template <typename Body>
void for_each_pack(const Device& device, Shape shape, const Body& body) {
  const int64_t packs = shape.rows * ceil_div(shape.cols, kPack);
  launch(device, for_each_pack_kernel<Body>, thread_each(packs), shape, body);
}

/// A tensor's shape as one row, for work that ignores rows.
inline Shape flat(const Tensor& tensor) {
  return {1, tensor.size()};
}

/// Shares one row among a block: calls body(col, count) for this thread's packs.
template <typename Body>
__device__ void for_own_packs(int cols, const Body& body) {
  for (int col = threadIdx.x * kPack; col < cols; col += blockDim.x * kPack) {
    body(col, cols - col);
  }
}

/// A block a row, whose size, and so the order of its sums, depends on the width alone.
inline Grid block_a_row(Shape shape, int most_threads = 256) {
  const int64_t threads = ceil_div(shape.cols, kPack * kWarp) * kWarp;
  return {.x = shape.rows,
          .threads = static_cast<int>(threads < most_threads ? threads : most_threads)};
}

}  // namespace nybble::cuda
