#pragma once

// Hopper's asynchronous matrix product: a group of four warps adds a 64 x 16 by 16 x N bf16 product
// to N / 2 sums a thread. Warp w holds rows 16w to 16w + 15, and sums 8i to 8i + 7 are the Square
// of columns 16i to 16i + 15.

#include "backend/cuda/hopper/barrier.cuh"

namespace nybble::cuda::hopper {

/// An operand in shared memory: rows of 128 bytes, swizzled as in FixedTile, from a multiple of
/// 1,024. Plain, a row runs along the sum, and 16 of depth is 32 bytes on. Transposed, a row is
/// one step of the sum, 16 of depth is 2,048 bytes on, and the next 64 columns are `panel_bytes`
/// on.
struct SharedOperand {
  uint64_t descriptor;

  __device__ static SharedOperand at(uint32_t address, int panel_bytes = 0) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
    return {kSwizzle128 | kEightRows | static_cast<uint32_t>(panel_bytes / 16) << 16 |
            (address & 0x3FFFF) / 16};
  }

  __device__ SharedOperand operator+(int bytes) const {
    const uint32_t low = static_cast<uint32_t>(descriptor) + bytes / 16;
    return {(descriptor & 0xFFFFFFFF00000000) | low};
  }
};

/// Comes before products that read registers which other instructions have written.
__device__ inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Closes a batch of products.
__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the `kPending` latest batches.
template <int kPending = 0>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving other uses of the sums across this point.
template <int kCount>
__device__ __forceinline__ void pin(float* sums) {
  unrolled<kCount>([&](int i) { asm volatile("" : "+f"(sums[i])::"memory"); });
}

__device__ __forceinline__ void pin(Fragment& left) {
  unrolled<4>([&](int i) { asm volatile("" : "+r"(left[i])::"memory"); });
}

/// Wgmma<N>::add(sums, left, right), with `left` in registers or in shared memory. The sums are
/// overwritten instead if `keep` is zero.
template <int kColumns>
struct Wgmma;

// The instruction names each of its registers, so each width is spelled out.
// clang-format off
#define NYBBLE_FOUR(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define NYBBLE_EIGHT(i) NYBBLE_FOUR(i), NYBBLE_FOUR((i) + 4)

#define NYBBLE_SUMS_8 NYBBLE_FOUR(0)
#define NYBBLE_SUMS_16 NYBBLE_EIGHT(0)
#define NYBBLE_SUMS_32 NYBBLE_SUMS_16, NYBBLE_EIGHT(8)
#define NYBBLE_SUMS_48 NYBBLE_SUMS_32, NYBBLE_EIGHT(16)
#define NYBBLE_SUMS_64 NYBBLE_SUMS_48, NYBBLE_EIGHT(24)
#define NYBBLE_SUMS_80 NYBBLE_SUMS_64, NYBBLE_EIGHT(32)
#define NYBBLE_SUMS_96 NYBBLE_SUMS_80, NYBBLE_EIGHT(40)
#define NYBBLE_SUMS_112 NYBBLE_SUMS_96, NYBBLE_EIGHT(48)
#define NYBBLE_SUMS_128 NYBBLE_SUMS_112, NYBBLE_EIGHT(56)
#define NYBBLE_SUMS_144 NYBBLE_SUMS_128, NYBBLE_EIGHT(64)
#define NYBBLE_SUMS_160 NYBBLE_SUMS_144, NYBBLE_EIGHT(72)
#define NYBBLE_SUMS_176 NYBBLE_SUMS_160, NYBBLE_EIGHT(80)
#define NYBBLE_SUMS_192 NYBBLE_SUMS_176, NYBBLE_EIGHT(88)
#define NYBBLE_SUMS_208 NYBBLE_SUMS_192, NYBBLE_EIGHT(96)
#define NYBBLE_SUMS_224 NYBBLE_SUMS_208, NYBBLE_EIGHT(104)
#define NYBBLE_SUMS_240 NYBBLE_SUMS_224, NYBBLE_EIGHT(112)
#define NYBBLE_SUMS_256 NYBBLE_SUMS_240, NYBBLE_EIGHT(120)

#define NYBBLE_NAMES_8 "%0, %1, %2, %3"
#define NYBBLE_NAMES_16 NYBBLE_NAMES_8 ", %4, %5, %6, %7"
#define NYBBLE_NAMES_32 NYBBLE_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NYBBLE_NAMES_48 NYBBLE_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NYBBLE_NAMES_64 NYBBLE_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NYBBLE_NAMES_80 NYBBLE_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NYBBLE_NAMES_96 NYBBLE_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NYBBLE_NAMES_112 NYBBLE_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NYBBLE_NAMES_128 NYBBLE_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NYBBLE_NAMES_144 NYBBLE_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NYBBLE_NAMES_160 NYBBLE_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NYBBLE_NAMES_176 NYBBLE_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NYBBLE_NAMES_192 NYBBLE_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NYBBLE_NAMES_208 NYBBLE_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NYBBLE_NAMES_224 NYBBLE_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NYBBLE_NAMES_240 NYBBLE_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NYBBLE_NAMES_256 NYBBLE_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

/// A to G number the operands that follow the sums.
#define NYBBLE_WGMMA(N, A, B, C, D, E, F, G)                                                \
  template <>                                                                               \
  struct Wgmma<N> {                                                                         \
    template <bool kRightTransposed = false>                                                \
    __device__ __forceinline__ static void add(float* sums, const Fragment& left,           \
                                               SharedOperand right, int keep = 1) {         \
      asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #F ", 0;"                       \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16"               \
                   " {" NYBBLE_NAMES_##N "}, {%" #A ", %" #B ", %" #C ", %" #D "},"         \
                   " %" #E ", keep, 1, 1, %" #G "; }"                                       \
                   : NYBBLE_SUMS_##N                                                        \
                   : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]),                \
                     "l"(right.descriptor), "r"(keep), "n"(int{kRightTransposed}));         \
    }                                                                                       \
    template <bool kLeftTransposed = false, bool kRightTransposed = false>                  \
    __device__ __forceinline__ static void add(float* sums, SharedOperand left,             \
                                               SharedOperand right, int keep = 1) {         \
      asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #C ", 0;"                       \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16"               \
                   " {" NYBBLE_NAMES_##N "}, %" #A ", %" #B ","                             \
                   " keep, 1, 1, %" #D ", %" #E "; }"                                       \
                   : NYBBLE_SUMS_##N                                                        \
                   : "l"(left.descriptor), "l"(right.descriptor), "r"(keep),                \
                     "n"(int{kLeftTransposed}), "n"(int{kRightTransposed}));                \
    }                                                                                       \
  }
// clang-format on

NYBBLE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10);
NYBBLE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14);
NYBBLE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22);
NYBBLE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30);
NYBBLE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38);
NYBBLE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46);
NYBBLE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54);
NYBBLE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62);
NYBBLE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70);
NYBBLE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78);
NYBBLE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86);
NYBBLE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94);
NYBBLE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102);
NYBBLE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110);
NYBBLE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118);
NYBBLE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126);
NYBBLE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134);

}  // namespace nybble::cuda::hopper
