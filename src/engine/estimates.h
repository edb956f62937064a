#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <tuple>
#include <vector>

// Estimates with 95% confidence intervals.

namespace nybble {

using ConfidenceInterval = std::array<double, 2>;

/// The share of independent trials that succeed.
class Rate {
 public:
  /// This rate less another, on the same trials.
  struct Difference {
    double value = 0;
    ConfidenceInterval interval{};  ///< Bonett and Price's
    int64_t gained = 0;
    int64_t lost = 0;
    double p_value = 1;  ///< of McNemar's exact test
  };

  explicit Rate(std::vector<bool> outcomes);

  const std::vector<bool>& outcomes() const { return outcomes_; }
  double value() const;
  /// Wilson's.
  ConfidenceInterval interval() const;
  Difference minus(const Rate& other) const;
  bool operator==(const Rate&) const = default;

 private:
  std::vector<bool> outcomes_;
};

/// A mean over values that come in clusters, of which only the clusters are independent.
class Mean {
 public:
  static constexpr double kUnbounded = std::numeric_limits<double>::infinity();

  /// Each cluster's total, and its number of values. No value lies outside `least` and `most`, and
  /// so neither does the interval.
  Mean(std::vector<double> totals, std::vector<int64_t> counts, double least = -kUnbounded,
       double most = kUnbounded);

  /// The constructor's arguments.
  auto parts() const { return std::tuple(totals_, counts_, least_, most_); }
  double value() const;
  /// Student's, with the cluster-robust standard error. One cluster cannot show its own spread.
  std::optional<ConfidenceInterval> interval() const;
  /// The mean of the differences, on the same clusters.
  Mean minus(const Mean& other) const;
  bool operator==(const Mean&) const = default;

 private:
  std::vector<double> totals_;
  std::vector<int64_t> counts_;
  double least_;
  double most_;
};

/// The 97.5th percentile of Student's t, within 0.001.
double student_quantile(int64_t degrees);

}  // namespace nybble
