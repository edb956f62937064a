#include "compress/feedback.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "backend/cpu/cpu.h"
#include "compress/input_statistics.h"
#include "core/random.h"
#include "format/codecs.h"

namespace nybble {
namespace {

constexpr int64_t kWidth = 96;
constexpr int64_t kRows = 70;

std::vector<float> gaussian(Random& random, int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) {
    value = random.normal();
  }
  return values;
}

/// Inputs with a few strong directions and one large channel, as a model's have. `kind` picks the
/// directions.
std::vector<float> correlated_inputs(uint64_t kind, int64_t tokens, uint64_t seed) {
  constexpr int64_t kDirections = 12;
  Random fixed(kind);
  const std::vector<float> directions = gaussian(fixed, kDirections * kWidth);
  Random random(seed);
  std::vector<float> x = gaussian(random, tokens * kWidth);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t direction = 0; direction < kDirections; ++direction) {
      const float amount = random.normal();
      for (int64_t col = 0; col < kWidth; ++col) {
        x[token * kWidth + col] += amount * directions[direction * kWidth + col];
      }
    }
    x[token * kWidth + 37] *= 4;
  }
  return x;
}

std::vector<float> moments_of(const std::vector<float>& x) {
  std::vector<float> moments(kWidth * kWidth);
  for (size_t first = 0; first < x.size(); first += kWidth) {
    for (int64_t i = 0; i < kWidth * kWidth; ++i) {
      moments[i] += x[first + i / kWidth] * x[first + i % kWidth];
    }
  }
  return moments;
}

double quadratic(const std::vector<float>& moments, const float* e) {
  double sum = 0;
  for (int64_t i = 0; i < kWidth * kWidth; ++i) {
    sum += double{moments[i]} * e[i / kWidth] * e[i % kWidth];
  }
  return sum;
}

class Feedback : public testing::Test {
 protected:
  HostMatrix matrix() const {
    return {.shape = {kRows, kWidth}, .data = reinterpret_cast<const std::byte*>(weights_.data())};
  }

  RoundedMatrix round(std::span<const SpanFactor> spans, const std::string& instruction_set = "") {
    return FeedbackRounder(instruction_set).round(matrix(), scale(), spans, threads_);
  }

  RoundedMatrix round_without_data() {
    return round_to_nvfp4(matrix(), scale(), Scales::search, threads_);
  }

  std::vector<float> errors(const RoundedMatrix& rounded) {
    std::vector<float> values =
        decode_matrix({.encoding = Encoding::nvfp4,
                       .shape = {kRows, kWidth},
                       .data = reinterpret_cast<const std::byte*>(rounded.codes.data()),
                       .block_scales = rounded.block_scales.data(),
                       .global_scale = scale()});
    std::ranges::transform(values, weights_, values.begin(), std::minus());
    return values;
  }

  /// The squared error of the outputs, over that of rounding without data.
  double output_error(const RoundedMatrix& rounded, const std::vector<float>& moments) {
    const auto total = [&](const std::vector<float>& e) {
      double sum = 0;
      for (int64_t row = 0; row < kRows; ++row) {
        sum += quadratic(moments, &e[row * kWidth]);
      }
      return sum;
    };
    return total(errors(rounded)) / total(errors(round_without_data()));
  }

  /// Shows `x` to `statistics`, the first `counts[0]` rows to expert 0 and so on.
  void show(InputStatistics& statistics, const std::vector<float>& x,
            const std::vector<int32_t>& counts, bool shared) {
    std::vector<int32_t> offsets = {0};
    for (const int32_t count : counts) {
      offsets.push_back(offsets.back() + count);
    }
    std::vector<int32_t> tokens(offsets.back());
    std::iota(tokens.begin(), tokens.end(), 0);
    statistics.add({backend_.get(), DType::f32}, backend_->upload(x).with_cols(kWidth),
                   {backend_->upload(offsets), shared ? backend_->upload(tokens) : Tensor()});
  }

  RoundedMatrix round(InputStatistics& statistics, int64_t expert) {
    return round(statistics.factors(expert, FeedbackRounder(), threads_));
  }

  Backend& backend() { return *backend_; }
  std::vector<float>& weights() { return weights_; }

 private:
  float scale() { return global_scale_for(largest_magnitude(matrix(), threads_), Scales::search); }

  Random random_{1};
  std::vector<float> weights_ = gaussian(random_, kRows* kWidth);
  ThreadPool threads_{2};
  std::shared_ptr<Backend> backend_ = make_cpu_backend({1});
};

TEST_F(Feedback, AFactorGivesTheQuadraticFormOfItsMoments) {
  const std::vector<float> moments = moments_of(correlated_inputs(1, 300, 2));
  for (const std::string& instruction_set : cpu_instruction_sets()) {
    const SpanFactor span = FeedbackRounder(instruction_set).factor(moments, kWidth);
    EXPECT_EQ(span.columns.front(), 37);
    const std::vector<float>& e = weights();
    double sum = 0;
    for (int64_t j = 0; j < kWidth; ++j) {
      double term = e[span.columns[j]];
      for (int64_t i = 0; i < j; ++i) {
        term += span.feedback[panel_offset(j / 16) + i * 16 + j % 16] * e[span.columns[i]];
      }
      sum += span.costs[j] * term * term;
    }
    EXPECT_NEAR(sum / quadratic(moments, e.data()), 1, 1e-4) << instruction_set;
  }
}

TEST_F(Feedback, LowersTheErrorOfOutputsOnOtherTokens) {
  const std::vector<float> seen = moments_of(correlated_inputs(1, 1000, 2));
  const std::vector<float> unseen = moments_of(correlated_inputs(1, 1000, 3));
  for (const std::string& instruction_set : cpu_instruction_sets()) {
    const SpanFactor span = FeedbackRounder(instruction_set).factor(seen, kWidth);
    const RoundedMatrix rounded = round({&span, 1}, instruction_set);
    EXPECT_LT(output_error(rounded, unseen), 0.3) << instruction_set;

    double squares = 0;
    for (const float error : errors(rounded)) {
      squares += error * error;
    }
    EXPECT_NEAR(rounded.error.error / squares, 1, 1e-4) << instruction_set;
    EXPECT_NEAR(rounded.error.signal / round_without_data().error.signal, 1, 1e-4);
  }
}

TEST_F(Feedback, WiderSpansDoBetter) {
  const std::vector<float> unseen = moments_of(correlated_inputs(1, 1000, 3));
  double before = 0.8;
  for (const auto& [most, even] : {std::pair(16, 16), std::pair(80, 48), std::pair(4096, 96)}) {
    InputStatistics statistics(backend(), 1, kWidth, most);
    show(statistics, correlated_inputs(1, 1000, 2), {1000}, false);
    EXPECT_EQ(statistics.span(), even);
    const double error = output_error(round(statistics, 0), unseen);
    EXPECT_LT(error, before) << most;
    before = error;
  }
}

TEST_F(Feedback, ExpertsWithFewTokensBorrowFromThoseThatShareTheirInput) {
  InputStatistics statistics(backend(), 3, kWidth, 4096);
  show(statistics, correlated_inputs(1, 1003, 2), {1000, 3, 0}, true);
  const std::vector<float> unseen = moments_of(correlated_inputs(1, 1000, 3));
  EXPECT_LT(output_error(round(statistics, 1), unseen), 0.6);
  EXPECT_LT(output_error(round(statistics, 2), unseen), 0.6);
}

TEST_F(Feedback, ExpertsWithFewTokensOfTheirOwnDoNoWorseThanWithoutData) {
  InputStatistics statistics(backend(), 4, kWidth, 4096);
  std::vector<float> x = correlated_inputs(2, 1000, 2);  // the first expert's are unlike the rest's
  std::ranges::copy(correlated_inputs(1, 9, 4), std::back_inserter(x));
  show(statistics, x, {1000, 8, 1, 0}, false);
  const std::vector<float> unseen = moments_of(correlated_inputs(1, 1000, 3));
  EXPECT_LT(output_error(round(statistics, 1), unseen), 1);
  EXPECT_LT(output_error(round(statistics, 2), unseen), 1.02);
  EXPECT_LE(round(statistics, 3).error.error, round_without_data().error.error * 1.0001);
}

TEST_F(Feedback, ScalesStayValidForZerosOutliersAndSingularMoments) {
  std::fill_n(weights().begin(), 40, 0.0F);
  weights()[200] = 3e4F;
  std::fill_n(weights().begin() + 5 * kWidth, kWidth, 1e-30F);
  const SpanFactor span = FeedbackRounder().factor(moments_of(correlated_inputs(1, 2, 2)), kWidth);
  const RoundedMatrix rounded = round({&span, 1});
  EXPECT_GT(std::ranges::min(rounded.block_scales), 0);
  EXPECT_LT(std::ranges::max(rounded.block_scales), kE4m3Nan);
  EXPECT_LT(rounded.error.relative(), 0.1);
}

TEST_F(Feedback, HeadroomYieldsToSmallInputs) {
  const auto limit = [&](float outlier) {
    InputStatistics statistics(backend(), 1, kWidth, 0);
    std::vector<float> x(10 * kWidth, 1);
    x[5] = -outlier;
    show(statistics, x, {10}, false);
    return statistics.limit();
  };
  EXPECT_EQ(limit(2), 32);
  EXPECT_EQ(limit(200), 1024);
  EXPECT_EQ(limit(4000), 5000);
}

}  // namespace
}  // namespace nybble
