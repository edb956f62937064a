#pragma once

// Attention's backward pass on Hopper, which takes a span of tokens at a time in two sweeps.
//
// The first goes by item (attention_gradient.cu). It makes the queries' gradients, and records the
// weights and the scores' gradients. The second goes by key (attention_key_gradient.cu), and sums
// those records' products with the queries and the output's gradient. So no two blocks add to the
// same sum, and nothing needs atomics.

#include "backend/cuda/hopper/attention_tiles.cuh"
#include "backend/cuda/reduce.cuh"

namespace nybble::cuda::hopper {

/// What the first sweep leaves for the second. Each array is [the span's items, most tiles] Panels,
/// swizzled as in shared memory, with a row for each key and a column for each head.
struct Records {
  Range tokens;
  uint8_t* weights;
  uint8_t* dscores;

  __device__ int64_t offset(const LatentProblem& p, int item) const {
    return int64_t{item - tokens.begin * p.token_items} * p.most_tiles * Panel::kBytes;
  }
};

struct KeyGradients {
  const bf16* doutput;
  float* sums;  ///< [keys, kKeyDim], over the spans so far
  bf16* rounded;
  int longest_sequence;
  int lead;  ///< the keys before the first query's own
};

/// The second sweep. Spans must come in order.
void add_key_gradients(const Device& device, const LatentProblem& p, const Records& records,
                       const KeyGradients& gradients);

}  // namespace nybble::cuda::hopper
