// Scoring and sampling tokens. Threads take rows of logits.

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/softmax.h"

namespace nybble::cpu {
namespace {

/// The tokens that the filters have left, in token order.
struct Candidates {
  const float* logits;
  const float* weights;  ///< proportional to the probabilities; the best is one
  int32_t* tokens;
  int64_t count;

  template <typename Predicate>
  void keep_if(const Predicate& keep) {
    count = std::remove_if(tokens, tokens + count, std::not_fn(keep)) - tokens;
  }

  double mass(const int32_t* begin, const int32_t* end) const {
    return std::accumulate(begin, end, 0.0,
                           [&](double sum, int32_t token) { return sum + weights[token]; });
  }

  double mass() const { return mass(tokens, tokens + count); }
};

/// The logit of the last token that top-p keeps, found by halving instead of sorting.
float nucleus_edge(const Candidates& candidates, double top_p) {
  thread_local Scratch memory;
  const double mass = candidates.mass();
  // Tokens lighter than this weigh less than what top-p drops, all together.
  const double light = std::min(1.0, (1 - top_p) * mass / static_cast<double>(candidates.count));
  auto* begin = memory.get<int32_t>(candidates.count);
  int32_t* end = std::copy_if(candidates.tokens, candidates.tokens + candidates.count, begin,
                              [&](int32_t token) { return candidates.weights[token] >= light; });
  double needed = top_p * mass;
  while (end - begin > 1) {
    int32_t* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, [&](int32_t a, int32_t b) {
      return candidates.logits[a] > candidates.logits[b];
    });
    if (const double upper = candidates.mass(begin, middle); upper >= needed) {
      end = middle;
    } else {
      needed -= upper;
      begin = middle;
    }
  }
  return candidates.logits[*begin];
}

int32_t sample_row(const Kernels& kernels, const Tensor& all_logits, const Sampling& sampling,
                   int64_t row) {
  thread_local Scratch weight_memory;
  thread_local Scratch token_memory;
  const int64_t vocabulary = all_logits.cols();
  const float* logits = all_logits.data<float>() + row * vocabulary;
  const float temperature = sampling.temperatures.data<float>()[row];
  const float top = kernels.softmax->largest(logits, vocabulary);
  float* weights = weight_memory.get(vocabulary);

  // Logits that make no distribution, for a NaN or an infinity, are also taken greedily.
  if (temperature <= 0 ||
      !(kernels.softmax->exponentiate(logits, vocabulary, top, 1 / temperature, weights) >= 1)) {
    return static_cast<int32_t>((std::find(logits, logits + vocabulary, top) - logits) %
                                vocabulary);
  }

  Candidates candidates = {logits, weights, token_memory.get<int32_t>(vocabulary), vocabulary};
  std::iota(candidates.tokens, candidates.tokens + vocabulary, 0);
  if (const int64_t top_k = sampling.top_k.data<int32_t>()[row]; top_k > 0 && top_k < vocabulary) {
    const float edge = kernels.softmax->kth_edge(logits, vocabulary, top_k);
    candidates.keep_if([&](int32_t token) { return logits[token] >= edge; });
  }
  if (const float top_p = sampling.top_p.data<float>()[row]; top_p < 1) {
    const float edge = nucleus_edge(candidates, top_p);
    candidates.keep_if([&](int32_t token) { return logits[token] >= edge; });
  }
  if (const float min_p = std::min(sampling.min_p.data<float>()[row], 1.0F); min_p > 0) {
    candidates.keep_if([&](int32_t token) { return weights[token] >= min_p; });
  }

  const double point = sampling.uniforms.data<float>()[row] * candidates.mass();
  double passed = 0;
  for (int64_t i = 0; i + 1 < candidates.count; ++i) {
    passed += weights[candidates.tokens[i]];
    if (passed > point) {
      return candidates.tokens[i];
    }
  }
  return candidates.tokens[candidates.count - 1];
}

float& logit_at(const Tensor& logits, int64_t row, int64_t token) {
  require(row >= 0 && row < logits.rows() && token >= 0 && token < logits.cols(),
          "there is no token ", token, " in row ", row, " of logits ", logits.shape());
  return logits.data<float>()[row * logits.cols() + token];
}

}  // namespace

void CpuBackend::score_tokens(const ScoredLogits& input, const TokenScores& scores) {
  const int64_t vocabulary = input.logits.cols();
  check_indices(input.tokens, vocabulary, "token");
  parallel(input.logits.rows(), rows_per_piece(vocabulary), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* logits = input.logits.data<float>() + row * vocabulary;
      const Softmax softmax(kernels_, logits, vocabulary, input.temperatures.data<float>()[row]);
      const float own = logits[input.tokens.data<int32_t>()[row]];
      scores.logprobs.data<float>()[row] = softmax.logprob(own);
      scores.entropies.data<float>()[row] = softmax.entropy();
      scores.log_sum_exp.data<float>()[row] = softmax.log_sum_exp();
    }
  });
}

void CpuBackend::score_tokens_gradient(const ScoredLogits& input, const TokenScores& scores,
                                       const Tensor& dlogprobs, const Tensor& dentropies,
                                       const Tensor& dlogits) {
  const int64_t vocabulary = input.logits.cols();
  parallel(input.logits.rows(), rows_per_piece(vocabulary), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const ScoreGradient gradient = {.token = input.tokens.data<int32_t>()[row],
                                      .temperature = input.temperatures.data<float>()[row],
                                      .log_sum_exp = scores.log_sum_exp.data<float>()[row],
                                      .entropy = scores.entropies.data<float>()[row],
                                      .dlogprob = dlogprobs.data<float>()[row],
                                      .dentropy = dentropies ? dentropies.data<float>()[row] : 0};
      kernels_.softmax->score_gradient(input.logits.data<float>() + row * vocabulary, vocabulary,
                                       gradient, window(dlogits, row));
    }
  });
}

void CpuBackend::penalize(const Tensor& entries, const Tensor& penalties, const Tensor& logits) {
  for (int64_t i = 0; i < entries.size(); i += 2) {
    const int32_t* entry = entries.data<int32_t>() + i;
    float& logit = logit_at(logits, entry[0], entry[1]);
    const float penalty = penalties.data<float>()[entry[0]];
    logit = logit > 0 ? logit / penalty : logit * penalty;
  }
}

void CpuBackend::adjust_logits(const Tensor& entries, const Tensor& addends, const Tensor& logits) {
  for (int64_t i = 0; i < addends.size(); ++i) {
    const int32_t* entry = entries.data<int32_t>() + 2 * i;
    logit_at(logits, entry[0], entry[1]) += addends.data<float>()[i];
  }
}

void CpuBackend::mask_logits(const Tensor& rows, const Tensor& masks, const Tensor& logits) {
  check_indices(rows, logits.rows(), "row");
  for (int64_t i = 0; i < rows.size(); ++i) {
    const uint32_t* mask = masks.data<uint32_t>() + i * masks.cols();
    float* row = logits.data<float>() + rows.data<int32_t>()[i] * logits.cols();
    for (int64_t token = 0; token < logits.cols(); ++token) {
      if (token / 32 >= masks.cols() || (mask[token / 32] >> (token % 32) & 1U) == 0) {
        row[token] = -std::numeric_limits<float>::infinity();
      }
    }
  }
}

void CpuBackend::sample(const Tensor& logits, const Sampling& sampling, const Tensor& tokens) {
  parallel(logits.rows(), rows_per_piece(4 * logits.cols()), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      tokens.data<int32_t>()[row] = sample_row(kernels_, logits, sampling, row);
    }
  });
}

}  // namespace nybble::cpu
