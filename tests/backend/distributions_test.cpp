#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/harness.h"

namespace nybble::kernel_test {
namespace {

constexpr double kImpossible = -std::numeric_limits<double>::infinity();

using Distributions = Kernel;

Table log_softmax(Table logits, double temperature) {
  for (int64_t row = 0; row < logits.rows; ++row) {
    double mass = 0;
    for (int64_t token = 0; token < logits.cols; ++token) {
      mass += std::exp(logits(row, token) / temperature);
    }
    for (int64_t token = 0; token < logits.cols; ++token) {
      logits(row, token) = logits(row, token) / temperature - std::log(mass);
    }
  }
  return logits;
}

TEST_P(Distributions, TopTokensComeBestFirstAndTiesGoToTheLowerToken) {
  for (const auto& [vocabulary, k] : {std::pair(5, 5), {101, 1}, {3000, 1024}, {40000, 20}}) {
    for (Table logits : {normal_f32(3, vocabulary), integers(3, vocabulary, -2, 2)}) {
      logits(1, 2) = kImpossible;
      Table expected(3, k);
      for (int64_t row = 0; row < 3; ++row) {
        Indices order = consecutive(0, vocabulary);
        std::ranges::stable_sort(order, std::greater(), [&](int t) { return logits(row, t); });
        std::copy_n(order.begin(), k, &expected(row, 0));
      }
      const Tensor input = put_f32(logits);
      const Tensor tokens = poisoned(3, k, DType::i32);
      run({tokens}, [&](Backend& device) { device.top_tokens(input, tokens); });
      expect_equal(str("the top ", k, " of ", vocabulary), tokens, expected);
    }
  }
}

TEST_P(Distributions, PickedLogprobsHaveTheScorersBitsAndTheirGradient) {
  constexpr int64_t kRows = 3;
  constexpr float kTemperature = 0.75F;
  for (const auto& [vocabulary, k] : {std::pair(7, 7), {101, 1}, {9001, 70}}) {
    const Table logits = normal_f32(kRows, vocabulary, 3);
    const Table logprobs = log_softmax(logits, kTemperature);
    const Table dlogprobs = normal_f32(kRows, k);
    Table tokens(kRows, k);
    Table expected(kRows, k);
    Table gradient(kRows, vocabulary);
    for (int64_t row = 0; row < kRows; ++row) {
      const Indices order = permutation(vocabulary);
      for (int64_t i = 0; i < k; ++i) {
        tokens(row, i) = order[i];
        expected(row, i) = logprobs(row, order[i]);
        for (int64_t token = 0; token < vocabulary; ++token) {
          const double own = token == order[i] ? 1 : 0;
          gradient(row, token) +=
              dlogprobs(row, i) * (own - std::exp(logprobs(row, token))) / kTemperature;
        }
      }
    }

    const ScoredLogits input{put_f32(logits), put(tokens, DType::i32),
                             put_f32(Table(1, kRows, kTemperature))};
    const Tensor picked = poisoned(kRows, k, DType::f32);
    const Tensor log_sum_exp = poisoned(1, kRows, DType::f32);
    const Tensor dpicked = put_f32(dlogprobs);
    const Tensor dlogits = poisoned(kRows, vocabulary);
    run({picked, dlogits}, [&](Backend& device) {
      device.pick_logprobs(input, picked, log_sum_exp);
      device.pick_logprobs_gradient(input, log_sum_exp, dpicked, dlogits);
    });
    expect_near("logprobs", picked, expected);
    expect_near("gradient", dlogits, gradient);

    const Tensor last = poisoned(kRows, 1, DType::i32);
    backend().copy_columns(input.tokens, k - 1, 1, last, 0);
    const TokenScores scores{poisoned(1, kRows, DType::f32), poisoned(1, kRows, DType::f32),
                             poisoned(1, kRows, DType::f32)};
    backend().score_tokens({input.logits, last, input.temperatures}, scores);
    for (int64_t row = 0; row < kRows; ++row) {
      EXPECT_EQ(get(scores.logprobs)(0, row), get(picked)(row, k - 1));
    }
  }
}

TEST_P(Distributions, DivergenceAndItsGradient) {
  constexpr int64_t kRows = 4;
  for (const int64_t vocabulary : {5, 101, 20001}) {
    Table targets = normal_f32(kRows, vocabulary, 3);
    Table logits = normal_f32(kRows, vocabulary, 3);
    std::copy_n(targets.values.begin(), vocabulary, logits.values.begin());
    targets(1, 3) = targets(2, 3) = logits(2, 3) = kImpossible;
    const Table p = log_softmax(targets, 2);
    const Table q = log_softmax(logits, 2);
    Table expected(1, kRows);
    Table gradient(kRows, vocabulary);
    for (int64_t row = 0; row < kRows; ++row) {
      for (int64_t token = 0; token < vocabulary; ++token) {
        const double target = std::exp(p(row, token));
        expected(0, row) += target > 0 ? target * (p(row, token) - q(row, token)) : 0;
        gradient(row, token) = 0.25 * (std::exp(q(row, token)) - target) / 2;
      }
    }

    const Divergence input{put_f32(targets), put_f32(logits), 2, 0.25F};
    const Tensor divergences = poisoned(1, kRows, DType::f32);
    const Tensor dlogits = poisoned(kRows, vocabulary);
    run({divergences, dlogits},
        [&](Backend& device) { device.divergence(input, divergences, dlogits); });
    expect_near("divergences", divergences, expected);
    expect_near("gradient", dlogits, gradient);
    EXPECT_EQ(get(divergences)(0, 0), 0);
    const Tensor alone = poisoned(1, kRows, DType::f32);
    backend().divergence(input, alone, {});
    expect_equal("without the gradient", alone, get(divergences));
  }
}

TEST_P(Distributions, LogitsAreAdjustedAndMasked) {
  Table expected = integers(3, 70, -9, 9);
  const Tensor logits = put_f32(expected);
  backend().adjust_logits(put(Indices{0, 69, 2, 0}).with_cols(2),
                          put_f32(Table::row(std::vector{0.5, -100.0})), logits);
  const Indices masks{5, INT32_MIN, -1, 0};
  backend().mask_logits(put(Indices{2, 1}), put(masks).with_cols(2), logits);

  expected(0, 69) += 0.5;
  expected(2, 0) -= 100;
  for (int token = 0; token < 70; ++token) {
    if (token != 0 && token != 2 && token != 63) {
      expected(2, token) = kImpossible;
    }
    if (token >= 32) {
      expected(1, token) = kImpossible;
    }
  }
  expect_equal("logits", logits, expected);
}

TEST_P(Distributions, AStartedReadSeesTheTensorAsItWas) {
  const Tensor tokens = put(Indices{1, 2, 3});
  const Backend::PendingRead first = backend().start_read(tokens);
  backend().copy_entries(put(Indices{7, 8}), put(Indices{1, 0, 0, 2}).with_cols(2), tokens);
  const Backend::PendingRead second = backend().start_read(tokens);
  Indices read(3);
  second(read.data());
  EXPECT_EQ(read, (Indices{8, 2, 7}));
  first(read.data());
  EXPECT_EQ(read, (Indices{1, 2, 3}));
}

NYBBLE_ON_EVERY_TARGET(Distributions);

}  // namespace
}  // namespace nybble::kernel_test
