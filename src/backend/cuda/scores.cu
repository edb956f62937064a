// Log-probabilities and entropies of rows of logits, and their gradient. A block sums a segment
// of a row, which it reads once; then a warp merges the row's segments.

#include "backend/cuda/kernels.h"
#include "backend/cuda/reduce.cuh"

namespace nybble::cuda {
namespace {

struct Problem {
  const float* logits;
  const int* tokens;
  const float* temperatures;
  float* logprobs;
  float* entropies;  ///< may be null
  float* log_sum_exp;
  int vocabulary;
  int picks = 1;  ///< tokens a row

  Problem(const ScoredLogits& input, const TokenScores& scores)
      : logits(input.logits.data<float>()),
        tokens(input.tokens.data<int>()),
        temperatures(input.temperatures.data<float>()),
        logprobs(scores.logprobs.data<float>()),
        entropies(scores.entropies.data<float>()),
        log_sum_exp(scores.log_sum_exp.data<float>()),
        vocabulary(static_cast<int>(input.logits.cols())) {}
};

constexpr int kThreads = Grid{}.threads;
constexpr int kThreadPacks = 2;
constexpr int kSegment = kThreads * kThreadPacks * kPack;

/// Of some logits' gaps, (logit - best) / temperature.
struct Sums {
  float best;
  float mass;    ///< of exp(gap)
  float moment;  ///< of gap * exp(gap)
};

__global__ void __launch_bounds__(kThreads) sum_segment_kernel(const Problem p, Sums* all_sums) {
  const int segments = pieces(p.vocabulary, kSegment);
  const int64_t row = blockIdx.x / segments;
  const int first = static_cast<int>(blockIdx.x % segments) * kSegment;
  const auto col = [&](int pack) {
    return first + (pack * kThreads + static_cast<int>(threadIdx.x)) * kPack;
  };
  await_inputs_briefly();

  Pack logits[kThreadPacks];
  unrolled<kThreadPacks>([&](int pack) {
    logits[pack] = load(p.logits + row * p.vocabulary + col(pack), p.vocabulary - col(pack));
  });
  const float coldness = 1 / p.temperatures[row];
  Sums sums{-INFINITY, 0, 0};
  unrolled<kThreadPacks, kPack>([&](int pack, int i) {
    logits[pack][i] = col(pack) + i < p.vocabulary ? logits[pack][i] : -INFINITY;
    sums.best = fmaxf(sums.best, logits[pack][i]);
  });
  sums.best = block_max(sums.best);

  const float origin = sums.best > -INFINITY ? sums.best : 0;  // all may be impossible
  unrolled<kThreadPacks, kPack>([&](int pack, int i) {
    const float gap = (logits[pack][i] - origin) * coldness;
    const float weight = expf(gap);
    sums.mass += weight;
    sums.moment += weight > 0 ? weight * gap : 0;
  });
  sums.mass = block_sum(sums.mass);
  sums.moment = block_sum(sums.moment);
  if (threadIdx.x == 0) {
    all_sums[blockIdx.x] = sums;
  }
}

__global__ void merge_segments_kernel(const Problem p, const Sums* all_sums) {
  const int segments = pieces(p.vocabulary, kSegment);
  const int64_t row = blockIdx.x;
  const Sums* sums = all_sums + row * segments;
  await_inputs_briefly();

  const auto picked = [&](int pick) {
    return pick < p.picks ? p.logits[row * p.vocabulary + p.tokens[row * p.picks + pick]] : 0;
  };
  float chosen = picked(lane_index());
  const float coldness = 1 / p.temperatures[row];
  float best = -INFINITY;
  for (int segment = lane_index(); segment < segments; segment += kWarp) {
    best = fmaxf(best, sums[segment].best);
  }
  best = warp_reduce(best, Larger{});

  float mass = 0;
  float moment = 0;
  for (int segment = lane_index(); segment < segments; segment += kWarp) {
    const Sums own = sums[segment];
    const float gap = (own.best - best) * coldness;
    const float weight = expf(gap);
    mass += weight * own.mass;
    moment += weight > 0 ? weight * (own.moment + gap * own.mass) : 0;
  }
  mass = warp_reduce(mass, Plus{});
  moment = warp_reduce(moment, Plus{});
  const float log_mass = logf(mass);
  for (int pick = lane_index(); pick < p.picks; pick += kWarp, chosen = picked(pick)) {
    p.logprobs[row * p.picks + pick] = fmaf(chosen - best, coldness, -log_mass);
  }
  if (lane_index() == 0) {
    p.log_sum_exp[row] = best * coldness + log_mass;
    if (p.entropies != nullptr) {
      p.entropies[row] = log_mass - moment / mass;
    }
  }
}

/// A block a row: every token gets the softmax's share, and then the picked ones are rewritten.
__global__ void picks_gradient_kernel(const Problem p, const float* dlogprobs, Floats dlogits) {
  const int64_t row = blockIdx.x;
  const float* logits = p.logits + row * p.vocabulary;
  const float* own = dlogprobs + row * p.picks;
  const float coldness = 1 / p.temperatures[row];
  float total = 0;
  for (int pick = threadIdx.x; pick < p.picks; pick += blockDim.x) {
    total += own[pick];
  }
  total = block_sum(total);
  const auto gradient = [&](float logit, float direct) {
    return (direct - total * expf(logit * coldness - p.log_sum_exp[row])) * coldness;
  };

  for_own_packs(p.vocabulary, [&](int col, int count) {
    const Pack values = load(logits + col, count);
    dlogits.store(row * p.vocabulary + col, count,
                  make_pack([&](int i) { return gradient(values[i], 0); }));
  });
  __syncthreads();
  for (int pick = threadIdx.x; pick < p.picks; pick += blockDim.x) {
    const int token = p.tokens[row * p.picks + pick];
    dlogits.store(row * p.vocabulary + token, 1, Pack{{gradient(logits[token], own[pick])}});
  }
}

void score_rows(const Device& device, const Problem& p, int64_t rows) {
  const int64_t segments = rows * pieces(p.vocabulary, kSegment);
  const Tensor sums = device.scratch<Sums>(segments);
  launch(device, sum_segment_kernel, {.x = segments, .starts_early = true}, p, sums.data<Sums>());
  launch(device, merge_segments_kernel, {.x = rows, .threads = kWarp, .starts_early = true}, p,
         sums.data<Sums>());
}

}  // namespace

void score_tokens(const Device& device, const ScoredLogits& input, const TokenScores& scores) {
  score_rows(device, Problem(input, scores), input.logits.rows());
}

void pick_logprobs(const Device& device, const ScoredLogits& input, const Tensor& logprobs,
                   const Tensor& log_sum_exp) {
  Problem p(input, {.logprobs = logprobs, .log_sum_exp = log_sum_exp});
  p.picks = static_cast<int>(logprobs.cols());
  score_rows(device, p, input.logits.rows());
}

void pick_logprobs_gradient(const Device& device, const ScoredLogits& input,
                            const Tensor& log_sum_exp, const Tensor& dlogprobs,
                            const Tensor& dlogits) {
  Problem p(input, {.log_sum_exp = log_sum_exp});
  p.picks = static_cast<int>(dlogprobs.cols());
  launch(device, picks_gradient_kernel, block_a_row(dlogits.shape(), 1024), p,
         dlogprobs.data<float>(), Floats(dlogits));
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
