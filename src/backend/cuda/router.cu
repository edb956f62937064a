// The router and its gradient. A warp takes one token, whose experts' scores it keeps in shared
// memory. Lane l looks after experts l, l + 32 and so on. A batch that fits one block is sorted by
// expert in the same kernel.

#include <algorithm>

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
  int64_t tokens;

  constexpr int scratch_words() const { return 2 * experts + static_cast<int>(rule.groups); }
};

__device__ void compute_scores(const Problem& p, int64_t token, float* scores) {
  const float* logits = p.logits + token * p.experts;
  if (p.rule.sigmoid) {
    for_own_values(logits, {0, p.experts}, lane_index(), kWarp,
                   [&](int e, float logit) { scores[e] = __fdividef(1, 1 + expf(-logit)); });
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

/// Takes the best expert top_k times. for_own(body) calls body(e, rank) for this lane's experts.
template <typename ForOwn>
__device__ void take_best(const Problem& p, const ForOwn& for_own, int* choices) {
  for (int k = 0; k < p.rule.top_k; ++k) {
    uint32_t best = kTaken;
    for_own([&](int, uint32_t rank) { best = max(best, rank); });
    best = __reduce_max_sync(kAllLanes, best);
    int choice = p.experts;
    for_own([&](int e, uint32_t rank) { choice = min(choice, rank == best ? e : p.experts); });
    choice = __reduce_min_sync(kAllLanes, choice);
    for_own([&](int e, uint32_t& rank) { rank = e == choice ? kTaken : rank; });
    if (lane_index() == 0) {
      choices[k] = choice;
    }
  }
  __syncwarp();
}

/// Fills `choices`, best first. `scores` is followed by room for experts' and groups' ranks.
__device__ void choose(const Problem& p, const float* bias, float* scores, int* choices) {
  auto* ranks = reinterpret_cast<uint32_t*>(scores + p.experts);
  if (bias != nullptr) {
    for_own_values(bias, {0, p.experts}, lane_index(), kWarp,
                   [&](int e, float shift) { ranks[e] = rank_of(scores[e] + shift); });
  } else {
    for (int e = lane_index(); e < p.experts; e += kWarp) {
      ranks[e] = rank_of(scores[e]);
    }
  }
  if (p.rule.groups > 1) {
    const auto biased = [&](int e) { return scores[e] + (bias != nullptr ? bias[e] : 0); };
    bar_groups(p, biased, ranks + p.experts, ranks);
  }

  if (p.experts > kPack * kWarp) {
    const auto in_memory = [&](const auto& body) {
      for (int e = lane_index(); e < p.experts; e += kWarp) {
        body(e, ranks[e]);
      }
    };
    take_best(p, in_memory, choices);
    return;
  }
  uint32_t held[kPack];
  const auto in_registers = [&](const auto& body) {
    unrolled<kPack>([&](int i) { body(i * kWarp + lane_index(), held[i]); });
  };
  in_registers([&](int e, uint32_t& rank) { rank = e < p.experts ? ranks[e] : kTaken; });
  take_best(p, in_registers, choices);
}

struct Outputs {
  int* choices;
  float* gates;
  int* offsets;  ///< with the next two, null unless one block has all tokens and is to sort them
  int* tokens;
  int* rows;
};

/// A row's number is how many choices come before its own.
__device__ void sort_few(const Problem& p, const int* choices, int count, const Outputs& out) {
  const auto choices_before = [&](int expert, int index) {
    int before = 0;
    for (int i = 0; i < count; ++i) {
      before += choices[i] < expert || (choices[i] == expert && i < index) ? 1 : 0;
    }
    return before;
  };
  for (int expert = threadIdx.x; expert <= p.experts; expert += blockDim.x) {
    out.offsets[expert] = choices_before(expert, 0);
  }
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int row = choices_before(choices[i], i);
    out.rows[i] = row;
    out.tokens[row] = i / static_cast<int>(p.rule.top_k);
  }
}

/// Shared memory holds the block's choices, and then each token's scores and ranks.
__global__ void __launch_bounds__(Grid{}.threads)
    route_kernel(const Problem p, int block_tokens, const float* bias, const Outputs out) {
  if (bias != nullptr && blockIdx.x == 0) {
    for_own_packs(p.experts, [&](int e, int) { prefetch_line(bias + e); });
  }
  await_inputs_briefly();
  const auto top_k = static_cast<int>(p.rule.top_k);
  auto* block_choices = shared_pointer<int>(dynamic_shared());
  const int64_t token = int64_t{blockIdx.x} * block_tokens + warp_index();

  if (warp_index() < block_tokens && token < p.tokens) {
    int* choices = block_choices + warp_index() * top_k;
    float* scores = reinterpret_cast<float*>(block_choices + block_tokens * top_k) +
                    warp_index() * p.scratch_words();
    compute_scores(p, token, scores);
    choose(p, bias, scores, choices);
    float sum = 0;
    for (int k = lane_index(); k < top_k; k += kWarp) {
      sum += scores[choices[k]];
    }
    sum = warp_reduce(sum, Plus{});
    const float normalizer = p.rule.normalize ? sum + kNormalizerFloor : 1;
    for (int k = lane_index(); k < top_k; k += kWarp) {
      out.choices[token * top_k + k] = choices[k];
      out.gates[token * top_k + k] = scores[choices[k]] / normalizer * p.rule.scale;
    }
  }
  if (out.offsets != nullptr) {
    __syncthreads();
    sort_few(p, block_choices, block_tokens * top_k, out);
  }
}

/// A block is one warp.
__global__ void route_gradient_kernel(const Problem p, const int* all_choices,
                                      const float* all_dgates, float* dlogits) {
  auto* scores = shared_pointer<float>(dynamic_shared());
  compute_scores(p, blockIdx.x, scores);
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
  return {logits.data<float>(), rule, static_cast<int>(logits.cols()), logits.rows()};
}

int token_bytes(const Problem& p) {
  return 4 * (p.scratch_words() + static_cast<int>(p.rule.top_k));
}

int most_block_tokens(const Problem& p) {
  constexpr int kSharedBytes = 32 * 1024;
  return std::clamp(kSharedBytes / token_bytes(p), 1, Grid{}.threads / kWarp);
}

void launch_router(const Device& device, const Problem& p, const Tensor& bias, const Routes& routes,
                   const ExpertOrder& order) {
  const auto block_tokens =
      static_cast<int>(std::clamp<int64_t>(p.tokens, 1, most_block_tokens(p)));
  const Grid grid{.x = ceil_div(p.tokens, block_tokens),
                  .shared_bytes = block_tokens * token_bytes(p),
                  .starts_early = true};
  const Outputs out{routes.experts.data<int>(), routes.gates.data<float>(),
                    order.offsets.data<int>(), order.tokens.data<int>(), order.rows.data<int>()};
  launch(device, route_kernel, grid, p, block_tokens, bias.data<float>(), out);
  device.note_sort(order.offsets.data<int>());
}

}  // namespace

void route(const Device& device, const Tensor& logits, const Tensor& bias, const RouterRule& rule,
           const Routes& routes) {
  launch_router(device, describe(logits, rule), bias, routes, {});
}

void route_and_sort(const Device& device, const Tensor& logits, const Tensor& bias,
                    const RouterRule& rule, const Routes& routes, const ExpertOrder& order) {
  const Problem p = describe(logits, rule);
  if (p.tokens > 0 && p.tokens <= most_block_tokens(p)) {
    launch_router(device, p, bias, routes, order);
  } else {
    launch_router(device, p, bias, routes, {});
    sort_by_expert(device, routes.experts, order);
  }
}

void route_gradient(const Device& device, const Tensor& logits, const RouterRule& rule,
                    const Tensor& experts, const Tensor& dgates, const Tensor& dlogits) {
  const Problem p = describe(logits, rule);
  const Grid grid{.x = p.tokens, .threads = kWarp, .shared_bytes = token_bytes(p)};
  launch(device, route_gradient_kernel, grid, p, experts.data<int>(), dgates.data<float>(),
         dlogits.data<float>());
}

}  // namespace nybble::cuda
