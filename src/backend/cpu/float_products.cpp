// A block widens a run of its inputs to f32 in cache, multiplies, and goes on to the next run.
// Every output is one chain of multiply-adds, so runs may have any size without changing a bit.

#include "backend/cpu/float_products.h"

#include <algorithm>

#include "backend/cpu/weights.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kRun = 128;

void widen_inputs(const Kernels& kernels, const BlockProduct& work, Range cols, const Rows& to) {
  if (work.picks == nullptr) {
    kernels.rows->convert({work.tokens, cols.size}, window(work.x, 0, cols.begin), to);
    return;
  }
  for (int64_t token = 0; token < work.tokens; ++token) {
    kernels.rows->convert({1, cols.size}, window(work.x, work.picks[token], cols.begin),
                          window(to, token, 0));
  }
}

void multiply_forward(const Kernels& kernels, const BlockProduct& work, float* sums,
                      int64_t stride) {
  thread_local Scratch inputs;
  thread_local Scratch weights;
  const Matrix& w = work.w;
  const int64_t panel = kernels.products->panel;
  if (work.tokens <= kMaxStreamRows && w.rows % panel == 0 && w.cols % 32 == 0) {
    float* a = inputs.get(work.tokens * w.cols);
    widen_inputs(kernels, work, {0, w.cols}, window(a, w.cols));
    kernels.products->stream(a, work.tokens, w, sums, stride);
    return;
  }

  constexpr int64_t kLongRun = 2 * kRun;  // only one panel of the weight is decoded at a time
  const int64_t a_row = padded(std::min(w.cols, kLongRun));
  float* a = inputs.get(work.tokens * a_row);
  float* b = weights.get(kLongRun * panel);
  for (int64_t k = 0; k < w.cols; k += kLongRun) {
    const Range run = {k, std::min(kLongRun, w.cols - k)};
    widen_inputs(kernels, work, run, window(a, a_row));
    for (int64_t col = 0; col < w.rows; col += panel) {
      const int64_t cols = std::min(panel, w.rows - col);
      kernels.products->decode_panel(submatrix(w, {col, cols}, run), b);
      kernels.products->multiply({.a = a,
                                  .a_row = a_row,
                                  .a_step = 1,
                                  .b = b,
                                  .b_step = panel,
                                  .c = sums + col,
                                  .c_row = stride,
                                  .rows = work.tokens,
                                  .cols = cols,
                                  .depth = run.size,
                                  .resume = k > 0});
    }
  }
}

void multiply_transposed(const Kernels& kernels, const BlockProduct& work, float* sums,
                         int64_t stride) {
  thread_local Scratch inputs;
  thread_local Scratch weights;
  const Matrix& w = work.w;
  // With few tokens a weight is hardly reused, so it is best decoded no further than the L1 cache.
  const int64_t most = work.tokens <= kMaxStreamRows ? 16 : kRun;
  const int64_t a_row = padded(std::min(w.rows, most));
  float* a = inputs.get(work.tokens * a_row);
  float* b = weights.get(most * stride);
  for (int64_t k = 0; k < w.rows; k += most) {
    const Range run = {k, std::min(most, w.rows - k)};
    widen_inputs(kernels, work, run, window(a, a_row));
    kernels.products->decode(submatrix(w, run, {0, w.cols}), b, stride);
    kernels.products->multiply({.a = a,
                                .a_row = a_row,
                                .a_step = 1,
                                .b = b,
                                .b_step = stride,
                                .c = sums,
                                .c_row = stride,
                                .rows = work.tokens,
                                .cols = w.cols,
                                .depth = run.size,
                                .resume = k > 0});
  }
}

}  // namespace

void multiply_floats(const Kernels& kernels, const BlockProduct& work) {
  thread_local Scratch memory;
  const int64_t width = work.transposed ? work.w.cols : work.w.rows;
  const int64_t depth = work.transposed ? work.w.rows : work.w.cols;
  const int64_t stride = padded(width);
  float* sums = memory.get(work.tokens * stride);
  if (depth == 0) {
    std::fill_n(sums, work.tokens * stride, 0.0F);
  } else if (work.transposed) {
    multiply_transposed(kernels, work, sums, stride);
  } else {
    multiply_forward(kernels, work, sums, stride);
  }
  kernels.rows->scale_add({work.tokens, width}, work.scale, window(sums, stride),
                          work.accumulate ? work.y : Rows{}, work.y);
}

}  // namespace nybble::cpu
