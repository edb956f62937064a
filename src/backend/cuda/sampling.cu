// Sampling, a team of blocks a row, each with a consecutive share of it. Probabilities become
// integers, so every sum is exact: the filters and the draw agree on them, whatever the team's
// size. Nothing is sorted: each filter is a threshold on the logits.

#include <algorithm>
#include <bit>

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
  float coldness;  ///< one over the temperature
  uint32_t lowest_rank = 0;
  float min_p = 0;

  /// The best token has 2^40, and any other possible one at least 1.
  __device__ Amount operator()(float logit) const {
    logit = fmaxf(logit, -INFINITY);
    if (logit == best) {
      return Amount{1} << 40;
    }
    const float ratio = expf((logit - best) * coldness);
    return rank_of(logit) >= lowest_rank && ratio >= min_p ? __float2ull_ru(ratio * 0x1p40F) : 0;
  }
};

/// Cuts `range` into a share for each warp, and gives lane l the mass of warp l's.
__device__ Amount masses_of_shares(const float* logits, Range range, const Kept& kept) {
  static_assert(kThresholdThreads == kWarp * kWarp);
  __shared__ Amount shares[kWarp];
  Amount mass = 0;
  for_own_values(logits, share_of_warp(range, warp_index()), lane_index(), kWarp,
                 [&](int, float logit) { mass += kept(logit); });
  mass = warp_reduce(mass, Plus{});
  __syncthreads();
  if (lane_index() == 0) {
    shares[warp_index()] = mass;
  }
  __syncthreads();
  return shares[lane_index()];
}

/// The first token at which the running mass passes `uniform` of the whole, or -1 if that is in
/// another block's range. Each round keeps the warp's share in which it happens.
__device__ int draw(const float* logits, Range range, const Kept& kept, float uniform, Team team) {
  Amount shares = masses_of_shares(logits, range, kept);
  const Amount members = team.gather(warp_reduce(shares, Plus{}));
  const Amount total = warp_reduce(members, Plus{});
  Amount point = min(__double2ull_rd(static_cast<double>(total) * uniform), total - 1);
  if (locate(members, point) != team.rank) {
    return -1;
  }
  while (true) {
    range = share_of_warp(range, locate(shares, point));
    if (range.end - range.begin <= 1) {
      return range.begin;
    }
    shares = masses_of_shares(logits, range, kept);
  }
}

/// The row's token in one block of the team, and -1 in the others.
__device__ int sample_row(const Problem& p, int row, Team team) {
  const float* logits = p.logits + int64_t{row} * p.vocabulary;
  const int share = pieces(p.vocabulary, team.size);
  const Range own{min(team.rank * share, p.vocabulary), min((team.rank + 1) * share, p.vocabulary)};
  const auto for_own_logits = [&](const auto& body) {
    for_own_values(logits, own, threadIdx.x, kThresholdThreads, body);
  };
  const auto threshold = [&](Amount target, const auto& amount_of) {
    return find_threshold(logits + own.begin, own.end - own.begin, target, amount_of, team).rank;
  };
  const float temperature = p.temperatures[row];
  const int top_k = p.top_k[row];
  const float top_p = p.top_p[row];
  const float min_p = p.min_p[row];
  const float uniform = p.uniforms[row];

  Amount best = 0;
  for_own_logits([&](int i, float logit) { best = max(best, ranked_index(rank_of(logit), i)); });
  const int likeliest = index_in(warp_reduce(team.gather(block_max(best)), Larger{}));
  if (!(temperature > 0)) {
    return team.rank == 0 ? likeliest : -1;
  }

  Kept kept{fmaxf(logits[likeliest], -INFINITY), 1 / temperature};
  if (top_k > 0 && top_k < p.vocabulary) {
    kept.lowest_rank = threshold(top_k, [](float) { return Amount{1}; });
  }
  if (top_p < 1) {
    Amount total = 0;
    for_own_logits([&](int, float logit) { total += kept(logit); });
    total = warp_reduce(team.gather(block_sum(total)), Plus{});
    const Amount target = max(__double2ull_ru(static_cast<double>(total) * top_p), Amount{1});
    kept.lowest_rank = threshold(target, kept);
  }
  kept.min_p = min_p;
  return draw(logits, own, kept, uniform, team);
}

__global__ void __launch_bounds__(kThresholdThreads) sample_kernel(const Problem p) {
  await_inputs_briefly();
  const Team team = Team::of_cluster();
  const int row = static_cast<int>(blockIdx.x) / team.size;
  const int token = sample_row(p, row, team);
  if (token >= 0 && threadIdx.x == 0) {
    p.tokens[row] = token;
  }
}

/// As many blocks as give each thread some logits and all run at once. Clusters cannot fill a GPU.
int team_size(const Device& device, Shape logits) {
  constexpr int64_t kLargestCluster = 8;
  if (!device.hopper() || logits.rows == 0) {
    return 1;
  }
  const int64_t useful = std::min(device.multiprocessors() * 3 / 4 / logits.rows,
                                  logits.cols / (int64_t{4} * kThresholdThreads));
  return static_cast<int>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(useful, 1, kLargestCluster)));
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
  const int team = team_size(device, logits.shape());
  const Grid grid{.x = logits.rows() * team,
                  .threads = kThresholdThreads,
                  .cluster = team,
                  .starts_early = true};
  launch(device, sample_kernel, grid, p);
}

}  // namespace nybble::cuda
