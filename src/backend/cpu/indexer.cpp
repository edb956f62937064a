// The sparse-attention indexer. A task scores a few queries of one sequence against every visible
// key, a chunk at a time, and then picks each query's best without sorting.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/keys.h"

namespace nybble::cpu {
namespace {

/// Lists the positions of the best `top_k` of `count` scores, in rising order. NaN ranks last.
void pick_best(const Kernels& kernels, float* scores, int64_t count, int64_t top_k,
               int32_t* positions) {
  std::transform(scores, scores + count, scores, [](float score) {
    return std::isnan(score) ? -std::numeric_limits<float>::infinity() : score;
  });
  const float edge = kernels.softmax->kth_edge(scores, count, top_k);
  int64_t ties = top_k - std::count_if(scores, scores + count, [&](float x) { return x > edge; });
  int64_t picked = 0;
  for (int32_t key = 0; picked < top_k; ++key) {
    positions[picked] = key;
    picked += scores[key] > edge ? 1 : 0;
    if (scores[key] == edge && ties-- > 0) {
      ++picked;
    }
  }
}

void select_block(const Kernels& kernels, const Indexing& indexing, const QueryBlock& block,
                  const Tensor& selection) {
  thread_local Scratch query_memory;
  thread_local Scratch product_memory;
  thread_local Scratch score_memory;
  const int64_t heads = indexing.weights.cols();
  const int64_t dim = indexing.keys.cols();
  const int64_t rows = block.queries * heads;
  float* queries = query_memory.get(rows * dim);
  float* products = product_memory.get(rows * kChunk);
  float* scores = score_memory.get(block.queries * block.keys);

  kernels.rows->convert({1, rows * dim}, window(indexing.queries, block.token), window(queries, 0));
  for (int64_t first = 0; first < block.keys; first += kChunk) {
    const KeyChunk chunk(kernels, indexing.layout, block, first);
    chunk.score(queries, {rows, dim}, indexing.keys, 0, products, kChunk);
    for (int64_t query = 0; query < block.queries; ++query) {
      const float* weights = indexing.weights.data<float>() + (block.token + query) * heads;
      kernels.softmax->sum_rectified({heads, chunk.size()}, products + query * heads * kChunk,
                                     kChunk, weights, scores + query * block.keys + first);
    }
  }
  for (int64_t query = 0; query < block.queries; ++query) {
    pick_best(kernels, scores + query * block.keys, block.visible(query), selection.cols(),
              selection.data<int32_t>() + (block.token + query) * selection.cols());
  }
}

}  // namespace

void CpuBackend::select_keys(const Indexing& indexing, const Tensor& selection) {
  const int64_t top_k = selection.cols();
  if (top_k == 0) {
    return;
  }
  const int64_t most = std::clamp<int64_t>(96 / indexing.weights.cols(), 1, 16);
  parallel(selection.rows(), most, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end;) {
      const QueryBlock block = query_block(indexing.layout, {}, token, end - token);
      if (const int64_t visible = block.visible(0); visible <= top_k) {
        int32_t* positions = selection.data<int32_t>() + token * top_k;
        std::iota(positions, positions + visible, 0);
        std::fill(positions + visible, positions + top_k, -1);
        ++token;
      } else {
        select_block(kernels_, indexing, block, selection);
        token += block.queries;
      }
    }
  });
}

}  // namespace nybble::cpu
