// Routing, and moving rows to and from the experts. Threads take pieces of tokens.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "backend/cpu/cpu_backend.h"

namespace nybble::cpu {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
/// Marks what may not be chosen: below every rank.
constexpr float kExcluded = -std::numeric_limits<float>::infinity();
constexpr float kGateFloor = 1e-20F;

void score_experts(const Kernels& kernels, const float* logits, int64_t experts, bool sigmoid,
                   float* scores) {
  if (sigmoid) {
    for (int64_t e = 0; e < experts; ++e) {
      scores[e] = 1 / (1 + std::exp(-logits[e]));
    }
    return;
  }
  const float top = kernels.softmax->largest(logits, experts);
  const float mass = kernels.softmax->exponentiate(logits, experts, top, 1, scores);
  for (int64_t e = 0; e < experts; ++e) {
    scores[e] /= mass;
  }
}

/// Finite or plus infinity, with NaN last.
float rank_of(float value) {
  return value > kLowest ? value : kLowest;
}

/// The index of the first highest rank, which is then excluded.
int64_t take_best(float* ranks, int64_t count) {
  float* best = std::max_element(ranks, ranks + count);
  *best = kExcluded;
  return best - ranks;
}

void exclude_groups(float* ranks, int64_t experts, const RouterRule& rule) {
  thread_local Scratch memory;
  float* group_ranks = memory.get(rule.groups);
  const int64_t size = experts / rule.groups;
  for (int64_t group = 0; group < rule.groups; ++group) {
    float best = kLowest;
    float second = size > 1 ? kLowest : 0;
    for (const float rank : std::span(ranks + group * size, size)) {
      second = std::max(second, std::min(best, rank));
      best = std::max(best, rank);
    }
    group_ranks[group] = rank_of(best + second);
  }
  for (int64_t kept = 0; kept < rule.kept_groups; ++kept) {
    take_best(group_ranks, rule.groups);
  }
  for (int64_t group = 0; group < rule.groups; ++group) {
    if (group_ranks[group] != kExcluded) {
      std::fill_n(ranks + group * size, size, kExcluded);
    }
  }
}

/// What the chosen scores are divided by.
float gate_divisor(const float* scores, const int32_t* chosen, const RouterRule& rule) {
  if (!rule.normalize) {
    return 1;
  }
  float total = 0;
  for (int64_t k = 0; k < rule.top_k; ++k) {
    total += scores[chosen[k]];
  }
  return total + kGateFloor;
}

}  // namespace

void CpuBackend::route(const Tensor& logits, const Tensor& bias, const RouterRule& rule,
                       const Routes& routes) {
  const int64_t experts = logits.cols();
  const int64_t eligible = rule.groups > 1 ? experts / rule.groups * rule.kept_groups : experts;
  require(rule.top_k <= eligible, "cannot choose ", rule.top_k, " experts from ", eligible);
  parallel(logits.rows(), rows_per_piece(8 * experts), [&](int64_t begin, int64_t end) {
    thread_local Scratch memory;
    float* scores = memory.get(2 * experts);
    float* ranks = scores + experts;
    for (int64_t token = begin; token < end; ++token) {
      score_experts(kernels_, logits.data<float>() + token * experts, experts, rule.sigmoid,
                    scores);
      for (int64_t e = 0; e < experts; ++e) {
        ranks[e] = rank_of(bias ? scores[e] + bias.data<float>()[e] : scores[e]);
      }
      if (rule.groups > 1) {
        exclude_groups(ranks, experts, rule);
      }
      int32_t* chosen = routes.experts.data<int32_t>() + token * rule.top_k;
      for (int64_t k = 0; k < rule.top_k; ++k) {
        chosen[k] = static_cast<int32_t>(take_best(ranks, experts));
      }
      const float divisor = gate_divisor(scores, chosen, rule);
      float* gates = routes.gates.data<float>() + token * rule.top_k;
      for (int64_t k = 0; k < rule.top_k; ++k) {
        gates[k] = scores[chosen[k]] / divisor * rule.scale;
      }
    }
  });
}

void CpuBackend::route_gradient(const Tensor& logits, const RouterRule& rule, const Tensor& experts,
                                const Tensor& dgates, const Tensor& dlogits) {
  const int64_t count = logits.cols();
  check_indices(experts, count, "expert");
  parallel(logits.rows(), rows_per_piece(8 * count), [&](int64_t begin, int64_t end) {
    thread_local Scratch memory;
    float* scores = memory.get(count);
    for (int64_t token = begin; token < end; ++token) {
      const int32_t* chosen = experts.data<int32_t>() + token * rule.top_k;
      const float* upstream = dgates.data<float>() + token * rule.top_k;
      float* gradient = dlogits.data<float>() + token * count;
      score_experts(kernels_, logits.data<float>() + token * count, count, rule.sigmoid, scores);
      const float divisor = gate_divisor(scores, chosen, rule);
      float shared = 0;  // what reaches every chosen score through the divisor
      for (int64_t k = 0; rule.normalize && k < rule.top_k; ++k) {
        shared += upstream[k] * scores[chosen[k]] / divisor;
      }

      // First the gradient by each score, times that score.
      std::fill_n(gradient, count, 0.0F);
      float total = 0;
      for (int64_t k = 0; k < rule.top_k; ++k) {
        gradient[chosen[k]] = (upstream[k] - shared) * rule.scale * (scores[chosen[k]] / divisor);
        total += gradient[chosen[k]];
      }
      for (int64_t e = 0; e < count; ++e) {
        gradient[e] -= scores[e] * (rule.sigmoid ? gradient[e] : total);
      }
    }
  });
}

void CpuBackend::sort_by_expert(const Tensor& experts, const ExpertOrder& order) {
  const int64_t count = order.offsets.size() - 1;
  check_indices(experts, count, "expert");
  const auto* choices = experts.data<int32_t>();
  auto* offsets = order.offsets.data<int32_t>();

  // A counting sort: each offset starts at its expert's end, and falls as rows are placed.
  std::fill_n(offsets, count + 1, 0);
  for (int64_t choice = 0; choice < experts.size(); ++choice) {
    ++offsets[choices[choice]];
  }
  std::partial_sum(offsets, offsets + count + 1, offsets);
  for (int64_t token = experts.rows() - 1; token >= 0; --token) {
    for (int64_t k = experts.cols() - 1; k >= 0; --k) {
      const int64_t choice = token * experts.cols() + k;
      const int32_t row = --offsets[choices[choice]];
      order.rows.data<int32_t>()[choice] = row;
      order.tokens.data<int32_t>()[row] = static_cast<int32_t>(token);
    }
  }
}

void CpuBackend::combine(const Tensor& x, const Tensor& rows, const Tensor& gates,
                         const Tensor& y) {
  check_indices(rows, x.rows(), "row");
  const int64_t top_k = rows.cols();
  parallel(y.rows(), rows_per_piece(top_k * x.cols()), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const float* own = gates ? gates.data<float>() + token * top_k : nullptr;
      kernels_.rows->combine({top_k, x.cols()}, window(x), rows.data<int32_t>() + token * top_k,
                             own, window(y, token));
    }
  });
}

void CpuBackend::combine_gradient(const Tensor& x, const Tensor& rows, const Tensor& gates,
                                  const Tensor& dy, const Tensor& dx, const Tensor& dgates) {
  check_indices(rows, dx.rows(), "row");
  const int64_t top_k = rows.cols();
  const Extent one = {1, dy.cols()};
  parallel(dy.rows(), rows_per_piece(top_k * dy.cols()), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const Rows upstream = window(dy, token);
      for (int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
        const int64_t row = rows.data<int32_t>()[choice];
        if (dgates) {
          kernels_.rows->dot(one, window(x, row), upstream, dgates.data<float>() + choice);
        }
        const float gate = gates ? gates.data<float>()[choice] : 1;
        kernels_.rows->scale_add(one, gate, upstream, {}, window(dx, row));
      }
    }
  });
}

}  // namespace nybble::cpu
