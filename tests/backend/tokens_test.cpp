#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/harness.h"

namespace nybble::kernel_test {
namespace {

using reference::Filters;

constexpr Filters kFilters[] = {
    {},
    {.temperature = 0},
    {.temperature = 0, .top_k = 5, .top_p = 0.5F},
    {.temperature = 0.6F},
    {.top_k = 1},
    {.temperature = 2, .top_k = 5},
    {.top_k = 1000000},
    {.top_p = 0.8F},
    {.temperature = 1.5F, .top_p = 0.95F},
    {.top_p = 1e-6F},
    {.min_p = 0.1F},
    {.min_p = 1},
    {.temperature = 3, .top_k = 40, .top_p = 0.7F},
    {.temperature = 1.3F, .top_k = 300, .top_p = 0.9F, .min_p = 0.02F},
};

std::string describe(const Filters& filters) {
  return str("temperature ", filters.temperature, ", top_k ", filters.top_k, ", top_p ",
             filters.top_p, ", min_p ", filters.min_p);
}

/// One row of logits to sample from.
struct Draw {
  Filters filters;
  float uniform = 0;
};

class Tokens : public Kernel {
 protected:
  TokenScores score(const ScoredLogits& input) {
    const int64_t rows = input.logits.rows();
    TokenScores scores = {poisoned(1, rows, DType::f32), poisoned(1, rows, DType::f32),
                          poisoned(1, rows, DType::f32)};
    run({scores.logprobs, scores.entropies, scores.log_sum_exp},
        [&](Backend& device) { device.score_tokens(input, scores); });
    return scores;
  }

  void check_scores(const Table& logits, const Indices& tokens) {
    SCOPED_TRACE(str("logits ", Shape{logits.rows, logits.cols}));
    Table temperatures(1, logits.rows);
    for (int64_t row = 0; row < logits.rows; ++row) {
      temperatures(0, row) = std::array{1.0F, 0.6F, 1.7F}[row % 3];
    }
    const ScoredLogits input = {put_f32(logits), put(tokens), put_f32(temperatures)};
    const TokenScores scores = score(input);
    for (const bool entropy : {false, true}) {
      const Table dlogprobs = normal_f32(1, logits.rows);
      const Table dentropies = normal_f32(1, logits.rows, entropy ? 1 : 0);
      const Tensor first = put_f32(dlogprobs);
      const Tensor second = entropy ? put_f32(dentropies) : Tensor();
      const Tensor dlogits = poisoned(logits.rows, logits.cols);
      run({dlogits}, [&](Backend& device) {
        device.score_tokens_gradient(input, scores, first, second, dlogits);
      });
      const reference::Scores expected =
          reference::score_tokens(logits, tokens, temperatures, dlogprobs, dentropies);
      expect_near(entropy ? "dlogits with entropy" : "dlogits", dlogits, expected.dlogits);
      if (entropy) {
        expect_near("logprobs", scores.logprobs, expected.logprobs);
        expect_near("entropies", scores.entropies, expected.entropies);
        expect_near("log_sum_exp", scores.log_sum_exp, expected.log_sum_exp);
      }
    }
  }

  Indices sample(const Table& logits, const std::vector<Draw>& draws) {
    const auto column = [&](DType dtype, const auto& field) {
      Table table(1, logits.rows);
      std::ranges::transform(draws, table.values.begin(), field);
      return put(table, dtype);
    };
    const Sampling sampling = {
        column(DType::f32, [](const Draw& draw) { return draw.filters.temperature; }),
        column(DType::i32, [](const Draw& draw) { return draw.filters.top_k; }),
        column(DType::f32, [](const Draw& draw) { return draw.filters.top_p; }),
        column(DType::f32, [](const Draw& draw) { return draw.filters.min_p; }),
        column(DType::f32, [](const Draw& draw) { return draw.uniform; })};
    const Tensor tokens = poisoned(1, logits.rows, DType::i32);
    run({tokens},
        [&, input = put_f32(logits)](Backend& device) { device.sample(input, sampling, tokens); });
    return backend().download<int32_t>(tokens);
  }

  /// Samples one row of logits with every filter, at both ends of the mass and at random points.
  void check_sampling(const Table& logits, int64_t points) {
    std::vector<Draw> draws;
    for (const Filters& filters : kFilters) {
      draws.push_back({filters, 0});
      draws.push_back({filters, 1 - 0x1p-24F});
      for (int64_t i = 2; i < points; ++i) {
        draws.push_back({filters, random_.uniform()});
      }
    }
    const Indices tokens = sample(logits.pick(Indices(draws.size(), 0)), draws);
    std::vector<double> chances;
    for (size_t i = 0; i < draws.size(); ++i) {
      const auto [filters, uniform] = draws[i];
      if (i % points == 0) {
        chances = reference::sampling_distribution(logits.values, filters);
      }
      const bool valid = tokens[i] >= 0 && tokens[i] < logits.cols;
      const double chance = valid ? chances[tokens[i]] : 0;
      const double low =
          std::accumulate(chances.begin(), chances.begin() + (valid ? tokens[i] : 0), 0.0);
      EXPECT_TRUE(chance > 0 && uniform >= low - kF32Arithmetic &&
                  uniform <= low + chance + kF32Arithmetic)
          << "vocabulary " << logits.cols << ", " << describe(filters) << ": the point " << uniform
          << " gave token " << tokens[i] << ", which has " << chance << " of the mass, from "
          << low;
    }
  }
};

TEST_P(Tokens, AreScoredAtTheirTemperatures) {
  for (const auto [rows, cols] : {Shape{0, 16}, Shape{4, 3}, Shape{70, 501}, Shape{3, 154880}}) {
    check_scores(normal_f32(rows, cols, 3), indices(rows, cols));
  }
}

TEST_P(Tokens, AreScoredAmongHugeAndImpossibleOnes) {
  Table logits = normal_f32(3, 40);
  logits(0, 7) = 95;  // its exponential overflows f32
  logits(0, 8) = 94;
  logits(1, 0) = -1e30F;
  logits(2, 39) = -HUGE_VAL;
  check_scores(logits, {3, 39, 0});

  Table masked = normal_f32(1, 10000);
  std::fill_n(&masked(0, 0), 9000, -HUGE_VAL);
  check_scores(masked, {9500});
}

TEST_P(Tokens, AreScoredAlikeInAnyBatch) {
  const Table logits = normal_f32(80, 5003, 3);
  expect_batch_invariant("logprobs", 80, [&](const Indices& rows) {
    const Tensor temperatures = put_f32(Table(1, std::ssize(rows), 0.7F));
    Table logprobs = get(score({put_f32(logits.pick(rows)), put(rows), temperatures}).logprobs);
    std::swap(logprobs.rows, logprobs.cols);
    return logprobs;
  });
}

TEST_P(Tokens, ArePenalizedTowardsLessLikely) {
  const Tensor logits = put_f32(Table::row<double>({3, -3, 0, 1, 3, -3, 5, 1})).with_cols(4);
  const Tensor penalties = put_f32(Table::row<double>({2, 1.5}));
  const Tensor entries = put(Indices{0, 0, 1, 1, 0, 2, 1, 0, 0, 1}).with_cols(2);
  run({logits}, [&](Backend& device) {
    device.penalize(entries.row_range(0, 0), penalties, logits);
    device.penalize(entries, penalties, logits);
  });
  expect_near("logits", logits.with_cols(8), Table::row<double>({1.5, -6, 0, 1, 2, -4.5, 5, 1}),
              0x1p-23);
}

TEST_P(Tokens, AreSampledFromWhatTheFiltersKeep) {
  EXPECT_TRUE(sample(Table(0, 16), {}).empty());
  check_sampling(Table(1, 1), 3);
  check_sampling(normal_f32(1, 13), 40);
  check_sampling(normal_f32(1, 501, 2), 40);
}

TEST_P(Tokens, ThatTieAreKeptTogether) {
  check_sampling(integers(1, 50, -2, 2), 40);
  check_sampling(Table(1, 7), 20);
  // Steps of a half also keep a large vocabulary's edges clear of f32's rounding.
  Table logits = normal_f32(1, 49152, 3);
  for (double& logit : logits.values) {
    logit = std::round(2 * logit) / 2;
  }
  check_sampling(logits, 4);
}

TEST_P(Tokens, AreSampledAlikeInAnyBatch) {
  const Table logits = normal_f32(1, 40003, 3);
  std::vector<Draw> draws(70);
  for (size_t i = 0; i < draws.size(); ++i) {
    draws[i] = {kFilters[i % std::size(kFilters)], random_.uniform()};
  }
  const Indices together = sample(logits.pick(Indices(draws.size(), 0)), draws);
  for (const int count : {1, 12, 24, 48}) {
    const Indices tokens =
        sample(logits.pick(Indices(count, 0)), {draws.begin(), draws.begin() + count});
    EXPECT_EQ(tokens, Indices(together.begin(), together.begin() + count)) << count << " rows";
  }
}

TEST_P(Tokens, ThatAreImpossibleAreNeverSampled) {
  Table logits = normal_f32(1, 40);
  for (const int token : {0, 1, 17, 39}) {
    logits(0, token) = -HUGE_VAL;
  }
  check_sampling(logits, 10);
}

TEST_P(Tokens, AreValidForNaN) {
  Table logits = normal_f32(4, 100);
  std::fill_n(&logits(0, 0), 100, std::nan(""));
  std::fill_n(&logits(1, 0), 100, -HUGE_VAL);
  logits(2, 50) = std::nan("");
  logits(3, 50) = HUGE_VAL;
  for (const Filters& filters : kFilters) {
    for (const int32_t token : sample(logits, std::vector(4, Draw{filters, 0.9F}))) {
      EXPECT_TRUE(token >= 0 && token < 100) << describe(filters) << " gave token " << token;
    }
  }
}

NYBBLE_ON_EVERY_TARGET(Tokens);

}  // namespace
}  // namespace nybble::kernel_test
