// Top tokens, several tokens' log-probabilities, and KL divergence. Threads take rows of logits.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/softmax.h"

namespace nybble::cpu {
namespace {

/// A row's probabilities, which are `weights` over `mass`.
struct Weights {
  Weights(const Kernels& kernels, const float* row, int64_t count, float scale, float* memory)
      : logits(row),
        weights(memory),
        top(kernels.softmax->largest(row, count)),
        mass(kernels.softmax->exponentiate(row, count, top, scale, memory)) {}

  const float* logits;
  float* weights;
  float top;
  float mass;
};

}  // namespace

void CpuBackend::top_tokens(const Tensor& logits, const Tensor& tokens) {
  const int64_t vocabulary = logits.cols();
  const int64_t k = tokens.cols();
  require(k <= std::min(vocabulary, kMostTopTokens), "cannot list the top ", k, " of ", vocabulary,
          " tokens");
  parallel(logits.rows(), rows_per_piece(vocabulary), [&](int64_t begin, int64_t end) {
    thread_local Scratch memory;
    auto* order = memory.get<int32_t>(vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      const auto value = [values = logits.data<float>() + row * vocabulary](int32_t token) {
        return std::isnan(values[token]) ? -std::numeric_limits<float>::infinity() : values[token];
      };
      std::iota(order, order + vocabulary, 0);
      std::partial_sort(order, order + k, order + vocabulary, [&](int32_t a, int32_t b) {
        return value(a) != value(b) ? value(a) > value(b) : a < b;
      });
      std::copy_n(order, k, tokens.data<int32_t>() + row * k);
    }
  });
}

void CpuBackend::pick_logprobs(const ScoredLogits& input, const Tensor& logprobs,
                               const Tensor& log_sum_exp) {
  const int64_t vocabulary = input.logits.cols();
  const int64_t k = logprobs.cols();
  check_indices(input.tokens, vocabulary, "token");
  parallel(input.logits.rows(), rows_per_piece(vocabulary), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* logits = input.logits.data<float>() + row * vocabulary;
      const Softmax softmax(kernels_, logits, vocabulary, input.temperatures.data<float>()[row]);
      for (int64_t i = row * k; i < (row + 1) * k; ++i) {
        logprobs.data<float>()[i] = softmax.logprob(logits[input.tokens.data<int32_t>()[i]]);
      }
      log_sum_exp.data<float>()[row] = softmax.log_sum_exp();
    }
  });
}

void CpuBackend::pick_logprobs_gradient(const ScoredLogits& input, const Tensor& log_sum_exp,
                                        const Tensor& dlogprobs, const Tensor& dlogits) {
  const int64_t vocabulary = input.logits.cols();
  const int64_t k = dlogprobs.cols();
  check_indices(input.tokens, vocabulary, "token");
  parallel(input.logits.rows(), rows_per_piece(vocabulary), [&](int64_t begin, int64_t end) {
    thread_local Scratch memory;
    float* probabilities = memory.get(vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      const float temperature = input.temperatures.data<float>()[row];
      const float* own = dlogprobs.data<float>() + row * k;
      const float total = std::accumulate(own, own + k, 0.0F);
      kernels_.softmax->exponentiate(input.logits.data<float>() + row * vocabulary, vocabulary,
                                     log_sum_exp.data<float>()[row] * temperature, 1 / temperature,
                                     probabilities);
      const Rows sums = window(probabilities, vocabulary);
      kernels_.rows->scale_add({1, vocabulary}, -total, sums, {}, sums);
      for (int64_t i = 0; i < k; ++i) {
        probabilities[input.tokens.data<int32_t>()[row * k + i]] += own[i];
      }
      kernels_.rows->scale_add({1, vocabulary}, 1 / temperature, sums, {}, window(dlogits, row));
    }
  });
}

void CpuBackend::divergence(const Divergence& input, const Tensor& divergences,
                            const Tensor& dlogits) {
  const int64_t vocabulary = input.logits.cols();
  const float scale = 1 / input.temperature;
  parallel(input.logits.rows(), rows_per_piece(vocabulary), [&](int64_t begin, int64_t end) {
    thread_local Scratch memory[2];
    for (int64_t row = begin; row < end; ++row) {
      const Weights p(kernels_, input.targets.data<float>() + row * vocabulary, vocabulary, scale,
                      memory[0].get(vocabulary));
      const Weights q(kernels_, input.logits.data<float>() + row * vocabulary, vocabulary, scale,
                      memory[1].get(vocabulary));
      double sum = 0;
      for (int64_t token = 0; token < vocabulary; ++token) {
        const float gap = (p.logits[token] - p.top) - (q.logits[token] - q.top);
        sum += p.weights[token] == 0 ? 0 : p.weights[token] * gap;
      }
      divergences.data<float>()[row] =
          static_cast<float>(sum * scale / p.mass + std::log(double{q.mass} / p.mass));
      if (dlogits) {
        for (int64_t token = 0; token < vocabulary; ++token) {
          q.weights[token] = q.weights[token] / q.mass - p.weights[token] / p.mass;
        }
        kernels_.rows->scale_add({1, vocabulary}, input.gradient_scale * scale,
                                 window(q.weights, vocabulary), {}, window(dlogits, row));
      }
    }
  });
}

}  // namespace nybble::cpu
