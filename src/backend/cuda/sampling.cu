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

/// The inverse of rank_of.
__device__ float value_of(uint32_t rank) {
  return __uint_as_float((rank & 0x80000000U) != 0 ? rank & 0x7FFFFFFFU : ~rank);
}

/// The tokens of one row that the filters have kept so far.
struct Kept {
  float best;
  float coldness;  ///< one over the temperature
  float lowest = -INFINITY;
  float min_p = 0;

  /// The best token has 2^40, and any other possible one at least 1.
  __device__ Amount operator()(float logit) const {
    logit = fmaxf(logit, -INFINITY);
    const float ratio = logit == best ? 1 : expf((logit - best) * coldness);
    return __float2ull_ru(logit >= lowest && ratio >= min_p ? ratio * 0x1p40F : 0);
  }
};

/// Combines the values of each warp, and gives lane l those of warp l.
template <typename Combine>
__device__ Amount by_warp(Amount value, Combine combine) {
  static_assert(kThresholdThreads == kWarp * kWarp);
  __shared__ Amount results[kWarp];
  value = warp_reduce(value, combine);
  __syncthreads();
  if (lane_index() == 0) {
    results[warp_index()] = value;
  }
  __syncthreads();
  return results[lane_index()];
}

template <typename Combine>
__device__ Amount team_reduce(Amount value, Combine combine, Team team) {
  return warp_reduce(team.gather(warp_reduce(by_warp(value, combine), combine)), combine);
}

/// Cuts `range` into a share for each warp, and gives lane l the mass of warp l's.
__device__ Amount masses_of_shares(const float* logits, Range range, const Kept& kept) {
  const Range share = share_of_warp(range, warp_index());
  Amount mass = 0;
  if (share.end - share.begin > kWarp) {
    for_own_values(logits, share, lane_index(), kWarp,
                   [&](int, float logit) { mass += kept(logit); });
  } else if (share.begin + lane_index() < share.end) {
    mass = kept(logits[share.begin + lane_index()]);
  }
  return by_warp(mass, Plus{});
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
    const int count = own.end - own.begin;
    return value_of(find_threshold(logits + own.begin, count, target, amount_of, team).rank);
  };
  const float temperature = p.temperatures[row];
  const int top_k = p.top_k[row];
  const float top_p = p.top_p[row];
  const float min_p = p.min_p[row];
  const float uniform = p.uniforms[row];

  float highest = -INFINITY;
  int place = own.begin;
  for_own_logits([&](int i, float logit) {
    place = logit > highest ? i : place;
    highest = fmaxf(highest, logit);
  });
  const Amount best = team_reduce(ranked_index(rank_of(highest), place), Larger{}, team);
  if (!(temperature > 0)) {
    return team.rank == 0 ? index_in(best) : -1;
  }

  Kept kept{value_of(best >> 32), 1 / temperature};
  if (top_k > 0 && top_k < p.vocabulary) {
    kept.lowest = threshold(top_k, [](float) { return Amount{1}; });
  }
  if (top_p < 1) {
    Amount total = 0;
    for_own_logits([&](int, float logit) { total += kept(logit); });
    total = team_reduce(total, Plus{}, team);
    const Amount target = max(__double2ull_ru(static_cast<double>(total) * top_p), Amount{1});
    kept.lowest = threshold(target, kept);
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

void adjust_logits(const Device& device, const Tensor& entries, const Tensor& addends,
                   const Tensor& logits) {
  const int* places = entries.data<int>();
  const float* amounts = addends.data<float>();
  float* values = logits.data<float>();
  const int64_t vocabulary = logits.cols();
  for_each(device, addends.size(), [=] __device__(int64_t i) {
    values[places[2 * i] * vocabulary + places[2 * i + 1]] += amounts[i];
  });
}

void mask_logits(const Device& device, const Tensor& rows, const Tensor& masks,
                 const Tensor& logits) {
  const int* masked = rows.data<int>();
  const uint32_t* bits = masks.data<uint32_t>();
  float* values = logits.data<float>();
  const int64_t words = masks.cols();
  const int64_t vocabulary = logits.cols();
  for_each(device, rows.size() * vocabulary, [=] __device__(int64_t i) {
    const int64_t mask = i / vocabulary;
    const int64_t token = i % vocabulary;
    if (token / 32 >= words || (bits[mask * words + token / 32] >> (token % 32) & 1U) == 0) {
      values[masked[mask] * vocabulary + token] = -INFINITY;
    }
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
