// Log-probabilities and entropies of rows of logits, and their gradient.

#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"

namespace nybble::cuda {
namespace {

struct Problem {
  const float* logits;
  const int* tokens;
  const float* temperatures;
  float* logprobs;
  float* entropies;
  float* log_sum_exp;
  int vocabulary;

  Problem(const ScoredLogits& input, const TokenScores& scores)
      : logits(input.logits.data<float>()),
        tokens(input.tokens.data<int>()),
        temperatures(input.temperatures.data<float>()),
        logprobs(scores.logprobs.data<float>()),
        entropies(scores.entropies.data<float>()),
        log_sum_exp(scores.log_sum_exp.data<float>()),
        vocabulary(static_cast<int>(input.logits.cols())) {}
};

/// A block a row, which it reads twice: for the largest logit, and for the sums.
__global__ void __launch_bounds__(1024) score_kernel(const Problem p) {
  const int64_t row = blockIdx.x;
  const float* logits = p.logits + row * p.vocabulary;
  const auto for_own_logits = [&](const auto& body) {
    for_own_packs(p.vocabulary, [&](int col, int count) {
      const Pack pack = load(logits + col, count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i < count) {
          body(pack[i]);
        }
      }
    });
  };
  float best = -INFINITY;
  for_own_logits([&](float logit) { best = fmaxf(best, logit); });
  best = block_max(best);

  const float coldness = 1 / p.temperatures[row];
  float mass = 0;
  float moment = 0;
  for_own_logits([&](float logit) {
    const float gap = (logit - best) * coldness;
    const float weight = expf(gap);
    mass += weight;
    moment += weight > 0 ? weight * gap : 0;
  });
  mass = block_sum(mass);
  moment = block_sum(moment);
  if (threadIdx.x == 0) {
    const float log_mass = logf(mass);
    p.logprobs[row] = (logits[p.tokens[row]] - best) * coldness - log_mass;
    p.entropies[row] = log_mass - moment / mass;
    p.log_sum_exp[row] = best * coldness + log_mass;
  }
}

}  // namespace

void score_tokens(const Device& device, const ScoredLogits& input, const TokenScores& scores) {
  launch(device, score_kernel, block_a_row(input.logits.shape(), 1024), Problem(input, scores));
}

void score_tokens_gradient(const Device& device, const ScoredLogits& input,
                           const TokenScores& scores, const Tensor& dlogprobs,
                           const Tensor& dentropies, const Tensor& dlogits) {
  const Problem p(input, scores);
  const float* by_logprob = dlogprobs.data<float>();
  const float* by_entropy = dentropies.data<float>();
  const Floats out(dlogits);
  for_each_pack(device, dlogits.shape(), [=] __device__(Place at) {
    const float coldness = 1 / p.temperatures[at.row];
    const Pack logits = load(p.logits + at.index, at.count);
    const Pack gradients = make_pack([&](int i) {
      const float logprob = logits[i] * coldness - p.log_sum_exp[at.row];
      const float probability = expf(logprob);
      const float chosen = at.col + i == p.tokens[at.row] ? 1 : 0;
      float gradient = by_logprob[at.row] * (chosen - probability);
      if (by_entropy != nullptr && probability > 0) {
        gradient -= by_entropy[at.row] * probability * (logprob + p.entropies[at.row]);
      }
      return gradient * coldness;
    });
    out.store(at.index, at.count, gradients);
  });
}

}  // namespace nybble::cuda
