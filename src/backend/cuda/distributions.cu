// Top tokens and KL divergence, a block for each row of logits.

#include <algorithm>

#include "backend/cuda/kernels.h"
#include "backend/cuda/threshold.cuh"

namespace nybble::cuda {
namespace {

static_assert(kMostTopTokens == kThresholdThreads);

/// Collects the tokens above the k-th largest logit in any order, and then those tied with it one
/// at a time. A token's place is the number of collected ones that beat it.
__global__ void __launch_bounds__(kThresholdThreads)
    top_tokens_kernel(const float* all_logits, int vocabulary, int k, int* tokens) {
  __shared__ Amount collected[kMostTopTokens];
  __shared__ int above;
  const float* logits = all_logits + int64_t{blockIdx.x} * vocabulary;
  const int own = static_cast<int>(threadIdx.x);
  if (own == 0) {
    above = 0;
  }
  const Threshold edge = find_threshold(logits, vocabulary, k, [](float) { return Amount{1}; });
  for_own_values(logits, {0, vocabulary}, own, kThresholdThreads, [&](int token, float logit) {
    if (rank_of(logit) > edge.rank) {
      collected[atomicAdd(&above, 1)] = ranked_index(rank_of(logit), token);
    }
  });

  Amount previous = ranked_index(edge.rank, 0) + 1;
  for (int place = k - static_cast<int>(edge.shortfall); place < k; ++place) {
    Amount next = 0;
    for_own_values(logits, {0, vocabulary}, own, kThresholdThreads, [&](int token, float logit) {
      const Amount ranked = ranked_index(rank_of(logit), token);
      next = ranked < previous ? max(next, ranked) : next;
    });
    previous = block_max(next);
    if (own == 0) {
      collected[place] = previous;
    }
  }
  __syncthreads();

  if (own < k) {
    int place = 0;
    for (int other = 0; other < k; ++other) {
      place += collected[other] > collected[own] ? 1 : 0;
    }
    tokens[int64_t{blockIdx.x} * k + place] = index_in(collected[own]);
  }
}

/// One row's distribution. The block must construct it together.
struct Softmax {
  const float* logits;
  float coldness;
  float best = -INFINITY;
  float mass = 0;

  __device__ Softmax(const float* row, int vocabulary, float temperature)
      : logits(row), coldness(1 / temperature) {
    for_own_values(logits, {0, vocabulary}, threadIdx.x, blockDim.x,
                   [&](int, float logit) { best = fmaxf(best, logit); });
    best = block_max(best);
    for_own_values(logits, {0, vocabulary}, threadIdx.x, blockDim.x,
                   [&](int, float logit) { mass = __fadd_rn(mass, expf(gap(logit))); });
    mass = block_sum(mass);
  }

  __device__ float gap(float logit) const { return __fmul_rn(logit - best, coldness); }
  __device__ float probability(float logit) const { return expf(gap(logit)) / mass; }
};

struct DivergenceProblem {
  const float* targets;
  const float* logits;
  int vocabulary;
  float temperature;
  float gradient_scale;
  float* divergences;
  bf16* dlogits;  ///< may be null
};

__global__ void __launch_bounds__(1024) divergence_kernel(const DivergenceProblem problem) {
  const int64_t first = int64_t{blockIdx.x} * problem.vocabulary;
  const Softmax p(problem.targets + first, problem.vocabulary, problem.temperature);
  const Softmax q(problem.logits + first, problem.vocabulary, problem.temperature);
  float sum = 0;
  for_own_packs(problem.vocabulary, [&](int col, int count) {
    const Pack targets = load(p.logits + col, count);
    const Pack logits = load(q.logits + col, count);
    const Pack gradients = make_pack([&](int i) {
      const float target = i < count ? p.probability(targets[i]) : 0;
      sum += target == 0 ? 0 : target * (p.gap(targets[i]) - q.gap(logits[i]));
      return (q.probability(logits[i]) - target) * q.coldness * problem.gradient_scale;
    });
    if (problem.dlogits != nullptr) {
      store(problem.dlogits + first + col, count, gradients);
    }
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) {
    problem.divergences[blockIdx.x] = sum + logf(q.mass / p.mass);
  }
}

}  // namespace

void top_tokens(const Device& device, const Tensor& logits, const Tensor& tokens) {
  const int64_t k = tokens.cols();
  require(k <= std::min(logits.cols(), kMostTopTokens), "cannot list the top ", k, " of ",
          logits.cols(), " tokens");
  launch(device, top_tokens_kernel, {.x = k > 0 ? logits.rows() : 0, .threads = kThresholdThreads},
         logits.data<float>(), static_cast<int>(logits.cols()), static_cast<int>(k),
         tokens.data<int>());
}

void divergence(const Device& device, const Divergence& input, const Tensor& divergences,
                const Tensor& dlogits) {
  launch(device, divergence_kernel, block_a_row(input.logits.shape(), 1024),
         DivergenceProblem{.targets = input.targets.data<float>(),
                           .logits = input.logits.data<float>(),
                           .vocabulary = static_cast<int>(input.logits.cols()),
                           .temperature = input.temperature,
                           .gradient_scale = input.gradient_scale,
                           .divergences = divergences.data<float>(),
                           .dlogits = activations(dlogits)});
}

}  // namespace nybble::cuda
