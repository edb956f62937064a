#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace nybble {

/// One step's figures, by the names that they have in metrics.jsonl.
using StepMetrics = std::map<std::string, double>;

/// Tells whether a noisy figure, of which more is better, has lost what it had gained.
class Trend {
 public:
  struct Fall {
    double from = 0;
    double to = 0;
  };

  explicit Trend(int64_t window) : window_(window) {}

  void add(double value);
  /// Noise is judged by the changes from one step to the next.
  std::optional<Fall> fall() const;
  std::optional<double> first() const { return first_; }

 private:
  int64_t window_;
  std::deque<double> recent_;
  int64_t count_ = 0;
  double squared_changes_ = 0;
  std::optional<double> first_;
  double early_ = 0;  ///< these two are means of a window
  double peak_ = 0;
};

/// Watches a run's metrics, and says plainly what is going wrong and what the likely cause is.
/// The warnings depend on the metrics alone, so a resumed run finds the same ones.
class HealthWatch {
 public:
  /// The steps over which figures are averaged.
  static constexpr int64_t kWindow = 5;

  /// The new warnings. One that still holds is repeated when the run is four times as long.
  std::vector<std::string> add(const StepMetrics& line);
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  struct Finding {
    std::string kind;
    std::string text;
  };

  void record(const StepMetrics& line);
  std::optional<Finding> lost_ground(const StepMetrics& line) const;
  std::optional<Finding> lost_signal(const StepMetrics& line) const;
  std::optional<Finding> lost_steering() const;

  std::string cause_of_collapse() const;
  std::string cause_of_no_signal(double reward) const;
  std::optional<std::string> regularizer_above(double share) const;
  /// Vanished entropy or cut episodes, if the run shows either.
  std::optional<std::string> degeneration() const;
  std::optional<std::string> truncation() const;
  std::optional<double> recent_mean(const std::string& name) const;

  std::vector<std::string> warnings_;
  std::map<std::string, int64_t> quiet_until_;  ///< by a finding's kind
  std::map<std::string, std::deque<double>> recent_;
  /// The second sees through more noise.
  std::array<Trend, 2> trends_ = {Trend(kWindow), Trend(4 * kWindow)};
  std::optional<double> entropy_;  ///< the latest; its bounds are of the recent mean
  double lowest_entropy_ = kInfinity;
  double highest_entropy_ = 0;
  double lowest_held_out_ = kInfinity;
  int64_t lowest_held_out_step_ = 0;
  int64_t flat_steps_ = 0;  ///< these two are in a row
  int64_t masked_steps_ = 0;
};

}  // namespace nybble
