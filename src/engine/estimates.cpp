#include "engine/estimates.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/error.h"

namespace nybble {
namespace {

/// The 97.5th percentile of the normal distribution.
constexpr double kZ = 1.959963984540054;

template <typename Number>
double total_of(const std::vector<Number>& values) {
  return static_cast<double>(std::accumulate(values.begin(), values.end(), 0.0L));
}

/// The chance of at most `heads` in so many tosses of a fair coin.
double binomial_tail(int64_t heads, int64_t tosses) {
  // The binomial coefficients outgrow a double, so they are kept as fraction * 2^exponent.
  double fraction = 1;
  int64_t exponent = -tosses;
  double tail = 0;
  for (int64_t count = 0; count <= heads; ++count) {
    tail += std::scalbln(fraction, exponent);
    int growth = 0;
    fraction = std::frexp(
        fraction * static_cast<double>(tosses - count) / static_cast<double>(count + 1), &growth);
    exponent += growth;
  }
  return tail;
}

}  // namespace

Rate::Rate(std::vector<bool> outcomes) : outcomes_(std::move(outcomes)) {
  require(!outcomes_.empty(), "a rate needs at least one trial");
}

double Rate::value() const {
  return total_of(outcomes_) / static_cast<double>(outcomes_.size());
}

ConfidenceInterval Rate::interval() const {
  const double rate = value();
  const auto count = static_cast<double>(outcomes_.size());
  const double weight = kZ * kZ / count;
  const double centre = (rate + weight / 2) / (1 + weight);
  const double half = kZ * std::sqrt((rate * (1 - rate) + weight / 4) / count) / (1 + weight);
  return {rate > 0 ? centre - half : 0, rate < 1 ? centre + half : 1};
}

Rate::Difference Rate::minus(const Rate& other) const {
  require(outcomes_.size() == other.outcomes_.size(), "rates of ", outcomes_.size(), " and ",
          other.outcomes_.size(), " trials cannot be paired");
  int64_t gained = 0;
  int64_t lost = 0;
  for (size_t trial = 0; trial < outcomes_.size(); ++trial) {
    gained += outcomes_[trial] && !other.outcomes_[trial] ? 1 : 0;
    lost += !outcomes_[trial] && other.outcomes_[trial] ? 1 : 0;
  }
  const auto count = static_cast<double>(outcomes_.size() + 2);
  const double centre = static_cast<double>(gained - lost) / count;
  const double changed = static_cast<double>(gained + lost + 2) / count;
  const double half = kZ * std::sqrt((changed - centre * centre) / count);
  return {.value = value() - other.value(),
          .interval = {std::max(centre - half, -1.0), std::min(centre + half, 1.0)},
          .gained = gained,
          .lost = lost,
          .p_value = std::min(2 * binomial_tail(std::min(gained, lost), gained + lost), 1.0)};
}

Mean::Mean(std::vector<double> totals, std::vector<int64_t> counts, double least, double most)
    : totals_(std::move(totals)), counts_(std::move(counts)), least_(least), most_(most) {
  require(totals_.size() == counts_.size() && total_of(counts_) > 0,
          "a mean needs a count for each total, and at least one value");
}

double Mean::value() const {
  return total_of(totals_) / total_of(counts_);
}

std::optional<ConfidenceInterval> Mean::interval() const {
  const int64_t clusters = std::ssize(counts_);
  if (clusters < 2) {
    return std::nullopt;
  }
  const double mean = value();
  double squares = 0;
  for (int64_t cluster = 0; cluster < clusters; ++cluster) {
    const double deviation = totals_[cluster] - mean * static_cast<double>(counts_[cluster]);
    squares += deviation * deviation;
  }
  const double variance =
      squares * static_cast<double>(clusters) / static_cast<double>(clusters - 1);
  const double half = student_quantile(clusters - 1) * std::sqrt(variance) / total_of(counts_);
  // Rounding can put the mean itself just below its bound.
  return ConfidenceInterval{std::max(mean - half, std::min(least_, mean)),
                            std::min(mean + half, most_)};
}

Mean Mean::minus(const Mean& other) const {
  require(totals_.size() == other.totals_.size(), "means of ", totals_.size(), " and ",
          other.totals_.size(), " clusters cannot be paired");
  std::vector<double> gaps(totals_.size());
  std::ranges::transform(totals_, other.totals_, gaps.begin(), std::minus());
  return {std::move(gaps), counts_};
}

double student_quantile(int64_t degrees) {
  require(degrees >= 1, "Student's t needs at least one degree of freedom, not ", degrees);
  constexpr std::array<double, 4> kFewDegrees = {12.7062, 4.3027, 3.1824, 2.7764};
  if (degrees <= std::ssize(kFewDegrees)) {
    return kFewDegrees[degrees - 1];
  }
  // The Cornish-Fisher series, in powers of 1 / degrees.
  const auto z = [](int power) { return std::pow(kZ, power); };
  const std::array<double, 5> terms = {
      kZ,
      (z(3) + kZ) / 4,
      (5 * z(5) + 16 * z(3) + 3 * kZ) / 96,
      (3 * z(7) + 19 * z(5) + 17 * z(3) - 15 * kZ) / 384,
      (79 * z(9) + 776 * z(7) + 1482 * z(5) - 1920 * z(3) - 945 * kZ) / 92160,
  };
  double quantile = 0;
  for (int power = 0; power < std::ssize(terms); ++power) {
    quantile += terms[power] / std::pow(static_cast<double>(degrees), power);
  }
  return quantile;
}

}  // namespace nybble
