// The FP8 KV cache's rows. A block packs a row; a thread unpacks eight elements of one.

#include <cuda_fp8.h>

#include "backend/cuda/kernels.h"
#include "backend/cuda/key_layout.cuh"
#include "backend/cuda/reduce.cuh"
#include "backend/packed_keys.h"

namespace nybble::cuda {
namespace {

struct alignas(kPack) Bytes {
  __nv_fp8_e4m3 values[kPack];
};

struct PackedRows {
  int* words;
  int width;

  __device__ int* row(int64_t index) const { return words + index * packed_key_words(width); }
  __device__ float& scale(int64_t index) const {
    return reinterpret_cast<float*>(row(index))[width / 4];
  }
  __device__ Bytes& bytes(int64_t index, int64_t col) const {
    return reinterpret_cast<Bytes*>(row(index))[col / kPack];
  }

  __device__ void unpack(int64_t index, int64_t col, bf16* keys) const {
    const Bytes own = bytes(index, col);
    const float factor = scale(index);
    store(keys + index * width + col, kPack,
          make_pack([&](int i) { return static_cast<float>(own.values[i]) * factor; }));
  }
};

__global__ void pack_keys_kernel(const bf16* keys, const int* rows, const PackedRows packed) {
  const bf16* key = keys + int64_t{blockIdx.x} * packed.width;
  const int row = rows[blockIdx.x];
  float largest = 0;
  for_own_packs(packed.width, [&](int col, int count) {
    largest = largest_magnitude(load(key + col, count), largest);
  });
  const float scale = packed_key_scale(block_max(largest));
  for_own_packs(packed.width, [&](int col, int count) {
    const Pack values = load(key + col, count);
    Bytes rounded;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      rounded.values[i] = __nv_fp8_e4m3(values[i] / scale);
    }
    packed.bytes(row, col) = rounded;
  });
  if (threadIdx.x == 0) {
    packed.scale(row) = scale;
  }
}

}  // namespace

void pack_keys(const Device& device, const Tensor& keys, const Tensor& rows, const Tensor& packed) {
  launch(device, pack_keys_kernel, block_a_row(keys.shape()), activations(keys), rows.data<int>(),
         PackedRows{packed.data<int>(), static_cast<int>(keys.cols())});
}

// Threads that reach the same row write the same values.
void unpack_keys(const Device& device, const Tensor& packed, const KeyLayout& layout,
                 const Tensor& selection, const Tensor& keys) {
  const PackedRows from{packed.data<int>(), static_cast<int>(keys.cols())};
  bf16* to = activations(keys);
  const DeviceLayout places(layout);
  const int64_t max_keys = layout.max_keys;
  const int64_t visible = (layout.offsets.size() - 1) * max_keys;
  if (selection && selection.size() < visible) {
    const int* selected = selection.data<int>();
    const int64_t top_k = selection.cols();
    for_each_pack(device, {selection.size(), keys.cols()}, [=] __device__(Place at) {
      if (const int position = selected[at.row]; position >= 0) {
        from.unpack(places.key_row(places.sequences[at.row / top_k], position), at.col, to);
      }
    });
    return;
  }
  for_each_pack(device, {visible, keys.cols()}, [=] __device__(Place at) {
    const auto sequence = static_cast<int>(at.row / max_keys);
    const auto position = static_cast<int>(at.row % max_keys);
    const int end = places.offsets[sequence + 1];
    if (places.offsets[sequence] < end && position <= places.positions[end - 1]) {
      from.unpack(places.key_row(sequence, position), at.col, to);
    }
  });
}

}  // namespace nybble::cuda
