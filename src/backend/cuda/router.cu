// The router and its gradient. A block is one warp and takes one token, whose experts' scores it
// keeps in shared memory. Lane l looks after experts l, l + 32 and so on.

#include "backend/cuda/kernels.h"
#include "backend/cuda/mma.cuh"
#include "backend/cuda/threshold.cuh"

namespace nybble::cuda {
namespace {

/// Below the rank of any score.
constexpr uint32_t kTaken = 0;
constexpr uint32_t kBarred = 1;

constexpr float kNormalizerFloor = 1e-20F;

struct Problem {
  const float* logits;
  RouterRule rule;
  int experts;
};

__device__ void compute_scores(const Problem& p, float* scores) {
  const float* logits = p.logits + int64_t{blockIdx.x} * p.experts;
  if (p.rule.sigmoid) {
    for (int e = lane_index(); e < p.experts; e += kWarp) {
      scores[e] = 1 / (1 + expf(-logits[e]));
    }
  } else {
    float best = -INFINITY;
    for (int e = lane_index(); e < p.experts; e += kWarp) {
      best = fmaxf(best, logits[e]);
    }
    best = warp_reduce(best, Larger{});
    float sum = 0;
    for (int e = lane_index(); e < p.experts; e += kWarp) {
      scores[e] = expf(logits[e] - best);
      sum += scores[e];
    }
    sum = warp_reduce(sum, Plus{});
    for (int e = lane_index(); e < p.experts; e += kWarp) {
      scores[e] /= sum;
    }
  }
  __syncwarp();
}

/// Bars the experts of all but the best groups. `group_ranks` is room for one value a group.
template <typename Biased>
__device__ void bar_groups(const Problem& p, const Biased& biased, uint32_t* group_ranks,
                           uint32_t* ranks) {
  const auto groups = static_cast<int>(p.rule.groups);
  const int size = p.experts / groups;
  for (int group = lane_index(); group < groups; group += kWarp) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      const float score = fmaxf(biased(e), -INFINITY);
      second = fmaxf(second, fminf(best, score));
      best = fmaxf(best, score);
    }
    group_ranks[group] = rank_of(size > 1 ? best + second : best);
  }
  __syncwarp();
  for (int e = lane_index(); e < p.experts; e += kWarp) {
    const Amount own = ranked_index(group_ranks[e / size], e / size);
    int better = 0;
    for (int group = 0; group < groups; ++group) {
      better += ranked_index(group_ranks[group], group) > own ? 1 : 0;
    }
    if (better >= p.rule.kept_groups) {
      ranks[e] = kBarred;
    }
  }
}

__global__ void route_kernel(const Problem p, const float* bias, int* all_choices,
                             float* all_gates) {
  auto* scores = shared_pointer<float>(dynamic_shared());
  auto* ranks = reinterpret_cast<uint32_t*>(scores + p.experts);
  compute_scores(p, scores);
  const auto biased = [&](int e) { return scores[e] + (bias != nullptr ? bias[e] : 0); };
  for (int e = lane_index(); e < p.experts; e += kWarp) {
    ranks[e] = rank_of(biased(e));
  }
  if (p.rule.groups > 1) {
    bar_groups(p, biased, ranks + p.experts, ranks);
  }

  int* choices = all_choices + blockIdx.x * p.rule.top_k;
  float sum = 0;
  for (int k = 0; k < p.rule.top_k; ++k) {
    Amount best = 0;
    for (int e = lane_index(); e < p.experts; e += kWarp) {
      best = max(best, ranked_index(ranks[e], e));
    }
    const int choice = index_in(warp_reduce(best, Larger{}));
    sum += scores[choice];
    if (choice % kWarp == lane_index()) {
      ranks[choice] = kTaken;
    }
    if (k % kWarp == lane_index()) {
      choices[k] = choice;
    }
  }
  const float normalizer = p.rule.normalize ? sum + kNormalizerFloor : 1;
  for (int k = lane_index(); k < p.rule.top_k; k += kWarp) {
    all_gates[blockIdx.x * p.rule.top_k + k] = scores[choices[k]] / normalizer * p.rule.scale;
  }
}

__global__ void route_gradient_kernel(const Problem p, const int* all_choices,
                                      const float* all_dgates, float* dlogits) {
  auto* scores = shared_pointer<float>(dynamic_shared());
  compute_scores(p, scores);
  const int* choices = all_choices + blockIdx.x * p.rule.top_k;
  const float* dgates = all_dgates + blockIdx.x * p.rule.top_k;
  float sum = 0;
  float weighted = 0;
  for (int k = 0; k < p.rule.top_k; ++k) {
    sum += scores[choices[k]];
    weighted += scores[choices[k]] * dgates[k];
  }
  const float normalizer = p.rule.normalize ? sum + kNormalizerFloor : 1;
  const float through_normalizer = p.rule.normalize ? weighted / normalizer : 0;
  const float factor = p.rule.scale / normalizer;
  // Normalized gates do not depend on the softmax's own sum.
  const float through_softmax = p.rule.normalize ? 0 : factor * weighted;

  for (int e = lane_index(); e < p.experts; e += kWarp) {
    float dscore = 0;
    for (int k = 0; k < p.rule.top_k; ++k) {
      dscore += choices[k] == e ? factor * (dgates[k] - through_normalizer) : 0;
    }
    dlogits[int64_t{blockIdx.x} * p.experts + e] =
        scores[e] * (p.rule.sigmoid ? dscore * (1 - scores[e]) : dscore - through_softmax);
  }
}

Problem describe(const Tensor& logits, const RouterRule& rule) {
  return {logits.data<float>(), rule, static_cast<int>(logits.cols())};
}

Grid warp_a_token(const Tensor& logits, const RouterRule& rule) {
  const auto bytes = static_cast<int>(4 * (2 * logits.cols() + rule.groups));
  return {.x = logits.rows(), .threads = kWarp, .shared_bytes = bytes};
}

}  // namespace

void route(const Device& device, const Tensor& logits, const Tensor& bias, const RouterRule& rule,
           const Routes& routes) {
  launch(device, route_kernel, warp_a_token(logits, rule), describe(logits, rule),
         bias.data<float>(), routes.experts.data<int>(), routes.gates.data<float>());
}

void route_gradient(const Device& device, const Tensor& logits, const RouterRule& rule,
                    const Tensor& experts, const Tensor& dgates, const Tensor& dlogits) {
  launch(device, route_gradient_kernel, warp_a_token(logits, rule), describe(logits, rule),
         experts.data<int>(), dgates.data<float>(), dlogits.data<float>());
}

}  // namespace nybble::cuda
