// Joining two strips of columns in one kernel, whose first blocks take the left strip and the rest
// the right. A warp takes a row of a normalized strip, and a thread eight elements of any other.

#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"
#include "backend/cuda/rotor.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = Grid{}.threads;

struct Side {
  const bf16* from = nullptr;
  int64_t from_pitch = 0;
  bf16* to = nullptr;
  int width = 0;
  int threads_a_row = 0;
  const float* gain = nullptr;
  float epsilon = 0;
  Rotor rotor;
};

struct Problem {
  Side sides[2];
  int64_t left_blocks;
  int64_t rows;
  int64_t to_pitch;
  const int* to_rows;  ///< or null
};

__device__ void normalize_row(const Side& side, const bf16* from, bf16* to) {
  constexpr int kStep = kWarp * kPack;
  float squares = 0;
  for (int col = lane_index() * kPack; col < side.width; col += kStep) {
    prefetch_line(side.gain + col);
    const Pack x = load(from + col, side.width - col);
    unrolled<kPack>([&](int i) { squares = fmaf(x[i], x[i], squares); });
  }
  const float mean = warp_reduce(squares, Plus{}) / static_cast<float>(side.width);
  const float inverse = 1 / sqrtf(mean + side.epsilon);
  for (int col = lane_index() * kPack; col < side.width; col += kStep) {
    const int count = side.width - col;
    const Pack x = load(from + col, count);
    const Pack gain = load(side.gain + col, count);
    store(to + col, count, make_pack([&](int i) { return x[i] * inverse * gain[i]; }));
  }
}

__global__ void __launch_bounds__(kThreads) join_kernel(const __grid_constant__ Problem p) {
  const bool right = blockIdx.x >= p.left_blocks;
  const Side& side = p.sides[right ? 1 : 0];
  const int64_t thread = (blockIdx.x - (right ? p.left_blocks : 0)) * kThreads + threadIdx.x;
  const int64_t row = thread / side.threads_a_row;
  const int col = static_cast<int>(thread - row * side.threads_a_row) * kPack;
  const int count = side.width - col;
  await_inputs_briefly();
  if (row >= p.rows) {
    return;
  }

  const bf16* from = side.from + row * side.from_pitch;
  bf16* to = side.to + (p.to_rows != nullptr ? p.to_rows[row] : row) * p.to_pitch;
  if (side.gain != nullptr) {
    normalize_row(side, from, to);
  } else if (side.rotor) {
    store(to + col, count, side.rotor.rotate(from, row, col, count));
  } else {
    store_raw(to + col, count, load_raw(from + col, count));
  }
}

Side describe(const Strip& strip, bf16* to) {
  if (strip.width == 0) {
    return {};
  }
  const auto width = static_cast<int>(strip.width);
  const Rotation rotation{.interleaved = strip.interleaved, .inverse = strip.inverse};
  return {.from = activations(strip.x) + strip.begin,
          .from_pitch = strip.x.cols(),
          .to = to,
          .width = width,
          .threads_a_row = strip.gain ? kWarp : pieces(width, kPack),
          .gain = strip.gain.data<float>(),
          .epsilon = strip.epsilon,
          .rotor = strip.angles ? Rotor(strip.angles, strip.x.rows(), rotation) : Rotor()};
}

}  // namespace

void join_strips(const Device& device, const Strip& left, const Strip& right, const Tensor& rows,
                 const Tensor& y) {
  if (left.x.rows() == 0) {
    return;
  }
  Problem p{.sides = {describe(left, activations(y)), describe(right, activations(y) + left.width)},
            .rows = left.x.rows(),
            .to_pitch = y.cols(),
            .to_rows = rows.data<int>()};
  const auto blocks = [&](const Side& side) {
    return ceil_div(p.rows * side.threads_a_row, kThreads);
  };
  p.left_blocks = blocks(p.sides[0]);
  launch(device, join_kernel, {.x = p.left_blocks + blocks(p.sides[1]), .starts_early = true}, p);
}

}  // namespace nybble::cuda
