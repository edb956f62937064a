// Attention. The unit of work is a block of queries and some heads that share one key head: its
// rows, a query's heads side by side, meet the keys a chunk at a time. Each sum runs over a
// query's own keys in rising order, so blocks, chunks and pages leave no mark on the result.

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/keys.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kBlockRows = 96;

/// Consecutive query heads of one key head.
struct Heads {
  int64_t key_head = 0;
  int64_t first = 0;
  int64_t count = 0;
};

/// Cuts each key head's query heads into parts of `size`, and numbers all the parts.
class HeadParts {
 public:
  HeadParts(const Attention& attention, int64_t size)
      : key_heads_(attention.key_heads), group_(attention.heads / key_heads_), size_(size) {}

  int64_t per_key_head() const { return ceil_div(group_, size_); }
  int64_t count() const { return key_heads_ * per_key_head(); }
  int64_t block_queries() const { return std::clamp<int64_t>(kBlockRows / size_, 1, 32); }

  Heads operator[](int64_t index) const {
    const int64_t key_head = index / per_key_head();
    const int64_t first = index % per_key_head() * size_;
    return {key_head, key_head * group_ + first, std::min(size_, group_ - first)};
  }

 private:
  int64_t key_heads_;
  int64_t group_;
  int64_t size_;
};

/// Widens the block's rows of a tensor [tokens, all heads * dim] to [queries * heads, dim].
float* widen_rows(const Kernels& kernels, const Tensor& tensor, const QueryBlock& block,
                  Heads heads, int64_t dim, Scratch& memory) {
  const int64_t cols = heads.count * dim;
  float* rows = memory.get(block.queries * cols);
  kernels.rows->convert({block.queries, cols}, window(tensor, block.token, heads.first * dim),
                        window(rows, cols));
  return rows;
}

/// sums [rows, value_dim] = weights [rows, keys] times the values. A query never meets a later
/// key, not even with a weight of zero, which a value that is not finite would turn into NaN.
void sum_values(const Kernels& kernels, const Attention& attention, const QueryBlock& block,
                Heads heads, const float* weights, int64_t stride, float* sums) {
  thread_local Scratch value_memory;
  const int64_t dim = attention.value_dim;
  const Tensor& source = attention.values ? attention.values : attention.keys;
  float* values = value_memory.get(kChunk * dim);

  for (int64_t first = 0; first < block.keys; first += kChunk) {
    const KeyChunk chunk(kernels, attention.layout, block, first);
    chunk.widen(source, heads.key_head * dim, dim, values);
    const auto add = [&](int64_t query, int64_t queries, int64_t begin, int64_t end) {
      const int64_t row = query * heads.count;
      kernels.products->multiply({.a = weights + row * stride + first + begin,
                                  .a_row = stride,
                                  .a_step = 1,
                                  .b = values + begin * dim,
                                  .b_step = dim,
                                  .c = sums + row * dim,
                                  .c_row = dim,
                                  .rows = queries * heads.count,
                                  .cols = dim,
                                  .depth = end - begin,
                                  .resume = first + begin > 0});
    };
    const auto seen = [&](int64_t query) {
      return std::clamp<int64_t>(block.visible(query) - first, 0, chunk.size());
    };
    // Enough queries to fill a register tile take the keys that they all see together.
    const int64_t step = ceil_div(kernels.products->tile_rows, heads.count);
    const int64_t team = seen(0) == chunk.size() ? block.queries : 2 * step;
    for (int64_t query = 0; query < block.queries; query += team) {
      const int64_t last = std::min(block.queries, query + team);
      const int64_t shared = seen(query);
      if (shared > 0) {
        add(query, last - query, 0, shared);
      }
      for (int64_t other = query + 1; other < last; ++other) {
        if (seen(other) > shared) {
          add(other, 1, shared, seen(other));
        }
      }
    }
  }
}

void attend_block(const Kernels& kernels, const Attention& attention, const QueryBlock& block,
                  Heads heads, const AttentionOutput& output) {
  thread_local Scratch query_memory;
  thread_local Scratch score_memory;
  thread_local Scratch sum_memory;
  thread_local Scratch mass_memory;
  const int64_t rows = block.queries * heads.count;
  const int64_t key_dim = attention.key_dim;
  const int64_t dim = attention.value_dim;
  const int64_t stride = round_up(block.keys, 2 * kMaxLanes) + kMaxLanes;
  const float* queries =
      widen_rows(kernels, attention.queries, block, heads, key_dim, query_memory);
  float* scores = score_memory.get(rows * stride);
  float* sums = sum_memory.get(rows * dim);
  float* masses = mass_memory.get(2 * rows);
  float* tops = masses + rows;

  for (int64_t first = 0; first < block.keys; first += kChunk) {
    const KeyChunk chunk(kernels, attention.layout, block, first);
    chunk.score(queries, {rows, key_dim}, attention.keys, heads.key_head * key_dim, scores + first,
                stride);
  }
  for (int64_t query = 0; query < block.queries; ++query) {
    const int64_t row = query * heads.count;
    kernels.softmax->exponentiate_rows({heads.count, block.visible(query)}, scores + row * stride,
                                       stride, attention.scale, tops + row, masses + row);
  }
  sum_values(kernels, attention, block, heads, scores, stride, sums);
  for (int64_t query = 0, row = 0; query < block.queries; ++query) {
    float* log_sum_exp =
        output.log_sum_exp.data<float>() + (block.token + query) * attention.heads + heads.first;
    for (int64_t head = 0; head < heads.count; ++head, ++row) {
      log_sum_exp[head] = tops[row] * attention.scale + std::log(masses[row]);
      const Rows to = window(output.values, block.token + query, (heads.first + head) * dim);
      kernels.rows->scale_add({1, dim}, 1 / masses[row], window(sums + row * dim, 0), {}, to);
    }
  }
}

/// One task's view of attend_gradient. The keys' and values' gradients are f32 sums.
struct Backward {
  const Attention& attention;
  const AttentionOutput& output;
  const Tensor& doutput;
  AttentionGradients gradients;
};

void differentiate_block(const Kernels& kernels, const Backward& backward, const QueryBlock& block,
                         Heads heads) {
  thread_local Scratch query_memory;
  thread_local Scratch upstream_memory;
  thread_local Scratch output_memory;
  thread_local Scratch memory;
  const Attention& attention = backward.attention;
  const int64_t rows = block.queries * heads.count;
  const int64_t key_dim = attention.key_dim;
  const int64_t dim = attention.value_dim;
  const int64_t key_col = heads.key_head * key_dim;
  const int64_t value_col = heads.key_head * dim;
  const bool latent = !attention.values;

  const float* queries =
      widen_rows(kernels, attention.queries, block, heads, key_dim, query_memory);
  float* upstream = widen_rows(kernels, backward.doutput, block, heads, dim, upstream_memory);
  float* outputs = widen_rows(kernels, backward.output.values, block, heads, dim, output_memory);
  float* probabilities = memory.get(rows * (2 * kChunk + key_dim + 1) + kChunk * key_dim);
  float* dscores = probabilities + rows * kChunk;
  float* dqueries = dscores + rows * kChunk;
  float* keys = dqueries + rows * key_dim;  // a chunk of keys, and then of gradients
  float* deltas = keys + kChunk * key_dim;
  kernels.rows->dot({rows, dim}, window(upstream, dim), window(outputs, dim), deltas);

  for (int64_t first = 0; first < block.keys; first += kChunk) {
    const KeyChunk chunk(kernels, attention.layout, block, first);
    chunk.score(queries, {rows, key_dim}, attention.keys, key_col, probabilities, kChunk);
    chunk.score(upstream, {rows, dim}, latent ? attention.keys : attention.values, value_col,
                dscores, kChunk);
    for (int64_t query = 0, row = 0; query < block.queries; ++query) {
      const float* log_sum_exp = backward.output.log_sum_exp.data<float>() +
                                 (block.token + query) * attention.heads + heads.first;
      for (int64_t head = 0; head < heads.count; ++head, ++row) {
        kernels.softmax->softmax_gradient(
            probabilities + row * kChunk, dscores + row * kChunk, chunk.size(),
            {block.visible(query) - first, attention.scale, log_sum_exp[head], deltas[row]});
      }
    }

    chunk.widen(attention.keys, key_col, key_dim, keys);
    kernels.products->multiply({.a = dscores,
                                .a_row = kChunk,
                                .a_step = 1,
                                .b = keys,
                                .b_step = key_dim,
                                .c = dqueries,
                                .c_row = key_dim,
                                .rows = rows,
                                .cols = key_dim,
                                .depth = chunk.size(),
                                .resume = first > 0});

    // keys [chunk, cols] = weightsᵀ x, in rows of `stride`.
    const auto spread = [&](const float* weights, const float* x, int64_t cols, int64_t stride,
                            bool resume) {
      kernels.products->multiply({.a = weights,
                                  .a_row = 1,
                                  .a_step = kChunk,
                                  .b = x,
                                  .b_step = cols,
                                  .c = keys,
                                  .c_row = stride,
                                  .rows = chunk.size(),
                                  .cols = cols,
                                  .depth = rows,
                                  .resume = resume});
    };
    spread(dscores, queries, key_dim, key_dim, false);
    if (latent) {
      spread(probabilities, upstream, dim, key_dim, true);
    }
    chunk.add_to(keys, key_dim, backward.gradients.keys, key_col);
    if (!latent) {
      spread(probabilities, upstream, dim, dim, false);
      chunk.add_to(keys, dim, backward.gradients.values, value_col);
    }
  }
  const int64_t cols = heads.count * key_dim;
  kernels.rows->convert({block.queries, cols}, window(dqueries, cols),
                        window(backward.gradients.queries, block.token, heads.first * key_dim));
}

}  // namespace

void CpuBackend::attend(const Attention& attention, const AttentionOutput& output) {
  const int64_t tokens = attention.queries.rows();
  if (tokens == 0) {
    return;
  }
  require(attention.scale > 0, "attention's scale must be positive, but is ", attention.scale);
  // A key head's query heads stay together, unless that would leave threads idle.
  const int64_t group = attention.heads / attention.key_heads;
  const int64_t cuts = ceil_div(pool_.size(), tokens * attention.key_heads);
  const HeadParts parts(attention, std::max(ceil_div(group, cuts), std::min<int64_t>(group, 4)));
  const int64_t most = std::min(parts.block_queries(), attention.layout.max_queries);
  const int64_t span = std::max<int64_t>(most, 1);
  const int64_t spans = ceil_div(tokens, span);

  // Later queries see more keys, so they go first.
  parallel(spans * parts.count(), 1, [&](int64_t task, int64_t /*end*/) {
    const int64_t begin = (spans - 1 - task / parts.count()) * span;
    const int64_t end = std::min(tokens, begin + span);
    for (int64_t token = begin; token < end;) {
      const QueryBlock block =
          query_block(attention.layout, attention.selection, token, end - token);
      attend_block(kernels_, attention, block, parts[task % parts.count()], output);
      token += block.queries;
    }
  });
}

void CpuBackend::attend_gradient(const Attention& attention, const AttentionOutput& output,
                                 const Tensor& doutput, const AttentionGradients& gradients) {
  // A task takes a whole sequence, so that its keys' sums have one order. Heads are cut by their
  // number alone, and each cut has sums of its own, which are added in order at the end.
  constexpr int64_t kMostHeads = 8;
  const HeadParts parts(attention, std::min(attention.heads / attention.key_heads, kMostHeads));
  const int64_t cuts = parts.per_key_head();
  const int64_t rows = attention.keys.rows();
  const auto make_sums = [&](const Tensor& like) {
    const Tensor sums = empty(DType::f32, {cuts * rows, like ? like.cols() : 0});
    zero(sums);
    return sums;
  };
  const Tensor key_sums = make_sums(attention.keys);
  const Tensor value_sums = make_sums(attention.values);

  const auto* offsets = attention.layout.offsets.data<int32_t>();
  const int64_t sequences = attention.layout.offsets.size() - 1;
  parallel(sequences * parts.count(), 1, [&](int64_t task, int64_t /*end*/) {
    const int64_t sequence = task / parts.count();
    const int64_t first_row = task % cuts * rows;
    const Backward backward = {attention,
                               output,
                               doutput,
                               {gradients.queries, key_sums.row_range(first_row, rows),
                                value_sums.row_range(first_row, rows)}};
    for (int64_t token = offsets[sequence]; token < offsets[sequence + 1];) {
      const int64_t most = std::min<int64_t>(parts.block_queries(), 16);
      const QueryBlock block = query_block(attention.layout, attention.selection, token, most);
      differentiate_block(kernels_, backward, block, parts[task % parts.count()]);
      token += block.queries;
    }
  });

  const auto finish = [&](const Tensor& sums, const Tensor& gradient) {
    const Tensor total = sums.row_range(0, rows);
    for (int64_t cut = 1; cut < cuts; ++cut) {
      add(total, sums.row_range(cut * rows, rows), total);
    }
    convert(total, gradient);
  };
  finish(key_sums, gradients.keys);
  if (attention.values) {
    finish(value_sums, gradients.values);
  }
}

}  // namespace nybble::cpu
