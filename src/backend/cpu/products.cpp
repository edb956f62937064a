// Weights and their products. A task makes one block of the output: it widens a run of its inputs
// to f32 in cache, multiplies, and goes on to the next run. Every output is one chain of
// multiply-adds, so blocks and runs may have any size without changing a bit.

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kBlockRows = 144;
constexpr int64_t kBlockCols = 256;
constexpr int64_t kRun = 128;
/// Multiply-adds that are not worth sharing with another thread.
constexpr int64_t kLeastWork = 1 << 17;

class CpuWeight final : public Weight {
 public:
  explicit CpuWeight(std::vector<HostMatrix> matrices)
      : Weight(std::ssize(matrices), matrices.front().shape), matrices_(std::move(matrices)) {}

  const HostMatrix& matrix(int64_t index) const { return matrices_[index]; }

  int64_t bytes() const override {
    int64_t total = 0;
    for (const HostMatrix& matrix : matrices_) {
      total += matrix.data_bytes() + matrix.scale_bytes();
    }
    return total;
  }

 private:
  std::vector<HostMatrix> matrices_;
};

const CpuWeight& cpu_weight(const Weight& weight) {
  const auto* own = dynamic_cast<const CpuWeight*>(&weight);
  require(own != nullptr, "a weight that another device holds cannot be used on the CPU");
  return *own;
}

struct Range {
  int64_t begin = 0;
  int64_t size = 0;
};

/// The `index`-th piece of [0, total).
Range piece(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min(size, total - index * size)};
}

Matrix submatrix(const HostMatrix& w, Range rows, Range cols) {
  const auto bytes = [&](int64_t elements) {
    if (w.encoding == Encoding::nvfp4) {
      return elements / 2;
    }
    return elements * (w.encoding == Encoding::f32 ? 4 : 2);
  };
  const int64_t first = rows.begin * w.shape.cols + cols.begin;
  Matrix part = {w.encoding, w.data + bytes(first), bytes(w.shape.cols), nullptr, 0, rows.size,
                 cols.size};
  if (w.encoding == Encoding::nvfp4) {
    part.scales = reinterpret_cast<const std::byte*>(w.block_scales) + first / kNvfp4Block;
    part.scale_stride = w.shape.cols / kNvfp4Block;
  }
  return part;
}

/// A stride that holds whole vectors, and does not put every row in the same cache sets.
int64_t padded(int64_t cols) {
  const int64_t whole = round_up(cols, kMaxLanes);
  return whole % 64 == 0 ? whole + kMaxLanes : whole;
}

/// One plain product within a call: an expert's, a head's, or the only one.
struct Part {
  int64_t matrix = 0;
  Range tokens;
  Range weight_rows;
  int64_t in_col = 0;   ///< its first column in the tensor that meets the weight's columns
  int64_t out_col = 0;  ///< and in the one that meets the weight's rows
};

/// The call's parts that have tokens, cut evenly to at most `most_tokens`, a multiple of `tile`.
/// The list lasts until this thread's next call.
const std::vector<Part>& list_parts(const Product& product, Shape weight, int64_t tokens,
                                    int64_t most_tokens, int64_t tile) {
  thread_local std::vector<Part> parts;
  parts.clear();
  const auto add = [&](Part part) {
    const Range all = part.tokens;
    if (all.size == 0) {
      return;
    }
    const int64_t size = round_up(ceil_div(all.size, ceil_div(all.size, most_tokens)), tile);
    for (int64_t done = 0; done < all.size; done += size) {
      part.tokens = {all.begin + done, std::min(size, all.size - done)};
      parts.push_back(part);
    }
  };
  if (product.expert_offsets) {
    const auto* offsets = product.expert_offsets.data<int32_t>();
    for (int64_t e = 0; e + 1 < product.expert_offsets.size(); ++e) {
      add({e, {offsets[e], offsets[e + 1] - offsets[e]}, {0, weight.rows}});
    }
  } else if (const HeadSplit& heads = product.heads; heads.count > 0) {
    for (int64_t h = 0; h < heads.count; ++h) {
      const Range rows = {h * heads.stride + heads.offset, heads.size};
      add({0, {0, tokens}, rows, h * weight.cols, h * heads.size});
    }
  } else {
    add({0, {0, tokens}, {0, weight.rows}});
  }
  return parts;
}

/// The size, a multiple of `unit` up to `most`, that cuts `total` evenly into `wanted` or more.
int64_t block_size(int64_t total, int64_t wanted, int64_t unit, int64_t most) {
  const int64_t blocks = std::max({wanted, ceil_div(total, most), int64_t{1}});
  return std::max(unit, round_up(ceil_div(total, blocks), unit));
}

/// How many tasks to cut `work` multiply-adds into, so that the threads finish together.
int64_t wanted_tasks(int64_t work, int64_t threads, int64_t each) {
  return threads == 1 ? 1 : std::clamp<int64_t>(work / kLeastWork, 1, each * threads);
}

/// One block of y, before its scale.
struct Block {
  const Tensor& x;
  const HostMatrix& w;
  const Part& part;
  Range cols;
  float* sums;
  int64_t stride;
};

void multiply_few_rows(const Kernels& kernels, const Block& block, const Matrix& w) {
  thread_local Scratch inputs;
  const Range tokens = block.part.tokens;
  float* a = inputs.get(tokens.size * w.cols);
  kernels.rows->convert({tokens.size, w.cols}, window(block.x, tokens.begin, block.part.in_col),
                        window(a, w.cols));
  kernels.products->stream(a, tokens.size, w, block.sums, block.stride);
}

void multiply_forward(const Kernels& kernels, const Block& block) {
  const Range tokens = block.part.tokens;
  const Range rows = {block.part.weight_rows.begin + block.cols.begin, block.cols.size};
  const int64_t depth = block.w.shape.cols;
  const int64_t panel = kernels.products->panel;
  if (tokens.size <= kMaxStreamRows && rows.size % panel == 0 && depth % 32 == 0) {
    multiply_few_rows(kernels, block, submatrix(block.w, rows, {0, depth}));
    return;
  }

  thread_local Scratch inputs;
  thread_local Scratch weights;
  constexpr int64_t kLongRun = 2 * kRun;  // only one panel of the weight is decoded at a time
  const int64_t a_row = padded(std::min(depth, kLongRun));
  float* a = inputs.get(tokens.size * a_row);
  float* b = weights.get(kLongRun * panel);
  for (int64_t k = 0; k < depth; k += kLongRun) {
    const Range run = {k, std::min(kLongRun, depth - k)};
    kernels.rows->convert({tokens.size, run.size},
                          window(block.x, tokens.begin, block.part.in_col + k), window(a, a_row));
    for (int64_t col = 0; col < rows.size; col += panel) {
      const int64_t cols = std::min(panel, rows.size - col);
      kernels.products->decode_panel(submatrix(block.w, {rows.begin + col, cols}, run), b);
      kernels.products->multiply({.a = a,
                                  .a_row = a_row,
                                  .a_step = 1,
                                  .b = b,
                                  .b_step = panel,
                                  .c = block.sums + col,
                                  .c_row = block.stride,
                                  .rows = tokens.size,
                                  .cols = cols,
                                  .depth = run.size,
                                  .resume = k > 0});
    }
  }
}

void multiply_transposed(const Kernels& kernels, const Block& block) {
  thread_local Scratch inputs;
  thread_local Scratch weights;
  const Range tokens = block.part.tokens;
  const Range rows = block.part.weight_rows;
  // With few tokens a weight is hardly reused, so it is best decoded no further than the L1 cache.
  const int64_t most = tokens.size <= kMaxStreamRows ? 16 : kRun;
  const int64_t a_row = padded(std::min(rows.size, most));
  float* a = inputs.get(tokens.size * a_row);
  float* b = weights.get(most * block.stride);
  for (int64_t k = 0; k < rows.size; k += most) {
    const Range run = {rows.begin + k, std::min(most, rows.size - k)};
    kernels.rows->convert({tokens.size, run.size},
                          window(block.x, tokens.begin, block.part.out_col + k), window(a, a_row));
    kernels.products->decode(submatrix(block.w, run, block.cols), b, block.stride);
    kernels.products->multiply({.a = a,
                                .a_row = a_row,
                                .a_step = 1,
                                .b = b,
                                .b_step = block.stride,
                                .c = block.sums,
                                .c_row = block.stride,
                                .rows = tokens.size,
                                .cols = block.cols.size,
                                .depth = run.size,
                                .resume = k > 0});
  }
}

/// Adds scale * outsᵀ ins, over the part's tokens, to the block `rows` by `cols` of its weight.
void add_outer_products(const Kernels& kernels, const Tensor& outs, const Tensor& ins,
                        const Part& part, Range rows, Range cols, float scale, const Rows& dw) {
  thread_local Scratch left;
  thread_local Scratch right;
  thread_local Scratch sums;
  const int64_t a_step = padded(rows.size);
  const int64_t stride = padded(cols.size);
  float* a = left.get(kRun * a_step);
  float* b = right.get(kRun * stride);
  float* c = sums.get(rows.size * stride);
  for (int64_t done = 0; done < part.tokens.size; done += kRun) {
    const int64_t token = part.tokens.begin + done;
    const int64_t run = std::min(kRun, part.tokens.size - done);
    kernels.rows->convert({run, rows.size}, window(outs, token, part.out_col + rows.begin),
                          window(a, a_step));
    kernels.rows->convert({run, cols.size}, window(ins, token, part.in_col + cols.begin),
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

std::shared_ptr<const Weight> CpuBackend::load_weight(std::span<const HostMatrix> matrices) {
  require(!matrices.empty(), "a weight needs at least one matrix");
  for (const HostMatrix& matrix : matrices) {
    require(matrix.shape == matrices.front().shape, "a weight's matrices must have one shape, not ",
            matrices.front().shape, " and ", matrix.shape);
    require(matrix.encoding != Encoding::nvfp4 || matrix.shape.cols % kNvfp4Block == 0,
            "an NVFP4 matrix needs a multiple of 16 columns, but is ", matrix.shape);
  }
  return std::make_shared<CpuWeight>(std::vector<HostMatrix>(matrices.begin(), matrices.end()));
}

std::shared_ptr<const Weight> CpuBackend::view_weight(const Tensor& stacked, int64_t matrices) {
  require(supports(stacked.dtype()), "a weight cannot be of ", stacked.dtype());
  require(matrices > 0 && stacked.rows() % matrices == 0, "cannot split ", stacked.shape(),
          " into ", matrices, " matrices");
  const auto owner = std::make_shared<const Tensor>(stacked);
  const Shape shape = {stacked.rows() / matrices, stacked.cols()};
  std::vector<HostMatrix> views;
  views.reserve(matrices);
  for (int64_t i = 0; i < matrices; ++i) {
    views.push_back({.encoding = stacked.dtype() == DType::f32 ? Encoding::f32 : Encoding::bf16,
                     .shape = shape,
                     .data = address(stacked, i * shape.rows),
                     .owner = owner});
  }
  return std::make_shared<CpuWeight>(std::move(views));
}

void CpuBackend::matmul(const Tensor& x, const Weight& weight, const Product& product,
                        const Tensor& y) {
  const CpuWeight& matrices = cpu_weight(weight);
  const std::vector<Part>& parts =
      list_parts(product, weight.shape(), x.rows(), kBlockRows, kernels_.products->tile_rows);
  if (parts.empty()) {
    return;
  }
  const int64_t weight_rows = parts.front().weight_rows.size;
  const int64_t width = product.transposed ? weight.shape().cols : weight_rows;
  const int64_t depth = product.transposed ? weight_rows : weight.shape().cols;
  // Decoding a weight costs about as much as multiplying it by three tokens.
  const int64_t work = (x.size() + 3 * std::ssize(parts) * depth) * width;
  const int64_t wanted = wanted_tasks(work, pool_.size(), 4);
  const int64_t unit = std::max(kernels_.products->panel, kNvfp4Block);
  const int64_t size = block_size(width, ceil_div(wanted, std::ssize(parts)), unit, kBlockCols);
  const int64_t blocks = ceil_div(width, size);
  const int64_t tasks = std::ssize(parts) * blocks;

  parallel(tasks, wanted == 1 ? tasks : 1, [&](int64_t begin, int64_t end) {
    thread_local Scratch sums;
    for (int64_t task = begin; task < end; ++task) {
      const Part& part = parts[task / blocks];
      const Range cols = piece(task % blocks, size, width);
      const int64_t stride = padded(cols.size);
      const Block block = {x,    matrices.matrix(part.matrix),        part,
                           cols, sums.get(part.tokens.size * stride), stride};
      if (depth == 0) {
        std::fill_n(block.sums, part.tokens.size * stride, 0.0F);
      } else if (product.transposed) {
        multiply_transposed(kernels_, block);
      } else {
        multiply_forward(kernels_, block);
      }
      const int64_t first = product.transposed ? part.in_col : part.out_col;
      const Rows to = window(y, part.tokens.begin, first + cols.begin);
      kernels_.rows->scale_add({part.tokens.size, cols.size}, product.scale * block.w.global_scale,
                               window(block.sums, stride), product.accumulate ? to : Rows{}, to);
    }
  });
}

void CpuBackend::matmul_weight_gradient(const Tensor& x, const Tensor& dy, const Product& product,
                                        const Tensor& dw) {
  const int64_t matrices = product.expert_offsets ? product.expert_offsets.size() - 1 : 1;
  const Shape shape = {dw.rows() / matrices, dw.cols()};
  const std::vector<Part>& parts = list_parts(product, shape, x.rows(), x.rows(), 1);
  if (parts.empty() || dw.size() == 0) {
    return;
  }
  const Tensor& outs = product.transposed ? x : dy;
  const Tensor& ins = product.transposed ? dy : x;
  const int64_t height = parts.front().weight_rows.size;

  // Each block widens its own inputs, so only the longer side is cut for the threads' sake.
  const int64_t wanted = wanted_tasks(outs.size() * shape.cols, pool_.size(), 1);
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
      const Range block_rows = piece(task % blocks / across, rows, height);
      const Range block_cols = piece(task % across, cols, shape.cols);
      const int64_t row = part.matrix * shape.rows + part.weight_rows.begin + block_rows.begin;
      add_outer_products(kernels_, outs, ins, part, block_rows, block_cols, product.scale,
                         window(dw, row, block_cols.begin));
    }
  });
}

void CpuBackend::embed(const Weight& table, const Tensor& ids, const Tensor& y) {
  const HostMatrix& w = cpu_weight(table).matrix(0);
  const int64_t cols = w.shape.cols;
  check_indices(ids, w.shape.rows, "token");
  parallel(ids.size(), rows_per_piece(cols), [&](int64_t begin, int64_t end) {
    thread_local Scratch decoded;
    float* row = decoded.get(padded(cols));
    for (int64_t i = begin; i < end; ++i) {
      kernels_.products->decode(submatrix(w, {ids.data<int32_t>()[i], 1}, {0, cols}), row, 0);
      kernels_.rows->scale_add({1, cols}, w.global_scale, window(row, 0), {}, window(y, i));
    }
  });
}

void CpuBackend::embed_gradient(const Tensor& dy, const Tensor& ids, const Tensor& dtable) {
  check_indices(ids, dtable.rows(), "token");
  // A task owns the ids of one remainder, so that each row's sum runs in token order.
  const int64_t tasks = std::clamp<int64_t>(dy.size() / kPiece, 1, pool_.size());
  parallel(tasks, 1, [&](int64_t task, int64_t /*end*/) {
    for (int64_t i = 0; i < ids.size(); ++i) {
      if (const int64_t id = ids.data<int32_t>()[i]; id % tasks == task) {
        const Rows sum = window(dtable, id);
        kernels_.rows->scale_add({1, dy.cols()}, 1, window(dy, i), sum, sum);
      }
    }
  });
}

}  // namespace nybble::cpu
