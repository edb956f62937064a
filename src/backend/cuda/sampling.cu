// Sampling, a block a row. Probabilities become integers, so every sum is exact and the filters
// and the draw agree on them. Nothing is sorted: each filter is a threshold on the logits.

#include "backend/cuda/kernels.h"
#include "backend/cuda/threshold.cuh"

namespace nybble::cuda {
namespace {

struct Problem {
  const float* logits;
  int vocabulary;
  const float* temperatures;
  const int* top_k;
  const float* top_p;
  const float* min_p;
  const float* uniforms;
  int* tokens;
};

/// The tokens of one row that the filters have kept so far.
struct Kept {
  float best;
  float temperature;
  uint32_t lowest_rank = 0;
  float min_p = 0;

  /// The best token has 2^40, and any other possible one at least 1.
  __device__ Amount operator()(float logit) const {
    logit = fmaxf(logit, -INFINITY);
    if (logit == best) {
      return Amount{1} << 40;
    }
    const float ratio = expf((logit - best) / temperature);
    return rank_of(logit) >= lowest_rank && ratio >= min_p ? __float2ull_ru(ratio * 0x1p40F) : 0;
  }
};

/// The first token at which the running mass passes `uniform` of the whole. Each round gives every
/// warp a share of the range, and keeps the share in which that happens.
__device__ int draw(const float* logits, int vocabulary, const Kept& kept, float uniform) {
  static_assert(kThresholdThreads == kWarp * kWarp);
  __shared__ Amount shares[kWarp];
  Range range{0, vocabulary};
  Amount point = 0;
  while (range.end - range.begin > 1) {
    Amount mass = 0;
    for_own_values(logits, share_of_warp(range, warp_index()), lane_index(), kWarp,
                   [&](int, float logit) { mass += kept(logit); });
    mass = warp_reduce(mass, Plus{});
    __syncthreads();
    if (lane_index() == 0) {
      shares[warp_index()] = mass;
    }
    __syncthreads();

    const Amount share = shares[lane_index()];
    if (range.end - range.begin == vocabulary) {
      const Amount total = warp_reduce(share, Plus{});
      point = min(__double2ull_rd(static_cast<double>(total) * uniform), total - 1);
    }
    const Amount before = sum_of_earlier_lanes(share);
    const int chosen = __ffs(__ballot_sync(kAllLanes, point < before + share)) - 1;
    point -= __shfl_sync(kAllLanes, before, chosen);
    range = share_of_warp(range, chosen);
  }
  return range.begin;
}

__device__ int sample_row(const Problem& p, int row) {
  const float* logits = p.logits + int64_t{row} * p.vocabulary;
  const auto for_own_logits = [&](const auto& body) {
    for_own_values(logits, {0, p.vocabulary}, threadIdx.x, kThresholdThreads, body);
  };
  Amount best = 0;
  for_own_logits([&](int i, float logit) { best = max(best, ranked_index(rank_of(logit), i)); });
  const int likeliest = index_in(block_max(best));
  if (!(p.temperatures[row] > 0)) {
    return likeliest;
  }

  Kept kept{fmaxf(logits[likeliest], -INFINITY), p.temperatures[row]};
  if (const int top_k = p.top_k[row]; top_k > 0 && top_k < p.vocabulary) {
    kept.lowest_rank =
        find_threshold(logits, p.vocabulary, top_k, [](float) { return Amount{1}; }).rank;
  }
  if (const float top_p = p.top_p[row]; top_p < 1) {
    Amount total = 0;
    for_own_logits([&](int, float logit) { total += kept(logit); });
    total = block_sum(total);
    const Amount target = max(__double2ull_ru(static_cast<double>(total) * top_p), Amount{1});
    kept.lowest_rank = find_threshold(logits, p.vocabulary, target, kept).rank;
  }
  kept.min_p = p.min_p[row];
  return draw(logits, p.vocabulary, kept, p.uniforms[row]);
}

__global__ void __launch_bounds__(kThresholdThreads) sample_kernel(const Problem p) {
  const int token = sample_row(p, blockIdx.x);
  if (threadIdx.x == 0) {
    p.tokens[blockIdx.x] = token;
  }
}

}  // namespace

void penalize(const Device& device, const Tensor& entries, const Tensor& penalties,
              const Tensor& logits) {
  const int* pairs = entries.data<int>();
  const float* factors = penalties.data<float>();
  float* values = logits.data<float>();
  const int64_t vocabulary = logits.cols();
  for_each(device, entries.size() / 2, [=] __device__(int64_t entry) {
    const int row = pairs[2 * entry];
    float& logit = values[row * vocabulary + pairs[2 * entry + 1]];
    logit = logit > 0 ? logit / factors[row] : logit * factors[row];
  });
}

void sample(const Device& device, const Tensor& logits, const Sampling& sampling,
            const Tensor& tokens) {
  const Problem p{.logits = logits.data<float>(),
                  .vocabulary = static_cast<int>(logits.cols()),
                  .temperatures = sampling.temperatures.data<float>(),
                  .top_k = sampling.top_k.data<int>(),
                  .top_p = sampling.top_p.data<float>(),
                  .min_p = sampling.min_p.data<float>(),
                  .uniforms = sampling.uniforms.data<float>(),
                  .tokens = tokens.data<int>()};
  launch(device, sample_kernel, {.x = logits.rows(), .threads = kThresholdThreads}, p);
}

}  // namespace nybble::cuda
