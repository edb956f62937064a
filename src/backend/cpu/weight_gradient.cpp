// Gradients by weights. A task makes one block of the gradient: it widens a run of tokens to f32 in
// cache, multiplies, and goes on to the next run, so every sum runs in token order.

#include <algorithm>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/parts.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kBlockRows = 144;
constexpr int64_t kBlockCols = 256;
constexpr int64_t kRun = 128;
/// Multiply-adds that are not worth sharing with another thread.
constexpr int64_t kLeastWork = 1 << 17;

/// The size, a multiple of `unit` up to `most`, that cuts `total` evenly into `wanted` or more.
int64_t block_size(int64_t total, int64_t wanted, int64_t unit, int64_t most) {
  const int64_t blocks = std::max({wanted, ceil_div(total, most), int64_t{1}});
  return std::max(unit, round_up(ceil_div(total, blocks), unit));
}

/// Adds scale * outsᵀ ins, over `tokens`, to the block `rows` by `cols` of a part's weight.
void add_outer_products(const Kernels& kernels, const Tensor& outs, const Tensor& ins, Range tokens,
                        const Placement& at, Range rows, Range cols, float scale, const Rows& dw) {
  thread_local Scratch left;
  thread_local Scratch right;
  thread_local Scratch sums;
  const int64_t a_step = padded(rows.size);
  const int64_t stride = padded(cols.size);
  float* a = left.get(kRun * a_step);
  float* b = right.get(kRun * stride);
  float* c = sums.get(rows.size * stride);
  for (int64_t done = 0; done < tokens.size; done += kRun) {
    const int64_t token = tokens.begin + done;
    const int64_t run = std::min(kRun, tokens.size - done);
    kernels.rows->convert({run, rows.size}, window(outs, token, at.out_col + rows.begin),
                          window(a, a_step));
    kernels.rows->convert({run, cols.size}, window(ins, token, at.in_col + cols.begin),
                          window(b, stride));
    kernels.products->multiply({.a = a,
                                .a_row = 1,
                                .a_step = a_step,
                                .b = b,
                                .b_step = stride,
                                .c = c,
                                .c_row = stride,
                                .rows = rows.size,
                                .cols = cols.size,
                                .depth = run,
                                .resume = done > 0});
  }
  kernels.rows->scale_add({rows.size, cols.size}, scale, window(c, stride), dw, dw);
}

}  // namespace

void CpuBackend::matmul_weight_gradient(const Tensor& x, const Tensor& dy, const Product& product,
                                        const Tensor& dw) {
  const int64_t matrices = product.expert_offsets ? product.expert_offsets.size() - 1 : 1;
  const Shape shape = {dw.rows() / matrices, dw.cols()};
  const std::vector<Part>& parts = list_parts(product, x.rows(), x.rows(), 1);
  if (parts.empty() || dw.size() == 0) {
    return;
  }
  const Tensor& outs = product.transposed ? x : dy;
  const Tensor& ins = product.transposed ? dy : x;
  const int64_t height = place(0, product.heads, shape).weight_rows.size;

  // Each block widens its own inputs, so only the longer side is cut for the threads' sake.
  const int64_t wanted =
      std::clamp<int64_t>(outs.size() * shape.cols / kLeastWork, 1, pool_.size());
  const int64_t cuts = ceil_div(wanted, std::ssize(parts));
  const bool tall = height > shape.cols;
  const int64_t rows =
      block_size(height, tall ? cuts : 1, kernels_.products->tile_rows, kBlockRows);
  const int64_t cols =
      block_size(shape.cols, tall ? 1 : cuts, kernels_.products->panel, kBlockCols);
  const int64_t across = ceil_div(shape.cols, cols);
  const int64_t blocks = ceil_div(height, rows) * across;
  const int64_t tasks = std::ssize(parts) * blocks;

  parallel(tasks, wanted == 1 ? tasks : 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const Part& part = parts[task / blocks];
      const Placement at = place(part.head, product.heads, shape);
      const Range block_rows = piece(task % blocks / across, rows, height);
      const Range block_cols = piece(task % across, cols, shape.cols);
      const int64_t row = part.matrix * shape.rows + at.weight_rows.begin + block_rows.begin;
      add_outer_products(kernels_, outs, ins, part.tokens, at, block_rows, block_cols,
                         product.scale, window(dw, row, block_cols.begin));
    }
  });
}

}  // namespace nybble::cpu
