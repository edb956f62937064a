#include "train/health.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <numeric>

#include "core/error.h"

namespace nybble {
namespace {

constexpr double kStandardErrors = 6;  // of a fall that is not chance
constexpr double kDominant = 0.5;      // a regularizer's share of the gradient
constexpr double kSuspect = 0.25;
constexpr double kOverfit = 1.1;  // the held-out loss over its lowest
constexpr const char* kCause = " The likely cause: ";

double figure(const StepMetrics& line, const std::string& name, double absent = 0) {
  const auto found = line.find(name);
  return found == line.end() ? absent : found->second;
}

int64_t step_of(const StepMetrics& line) {
  const double step = figure(line, "step");
  require(step >= 1 && step < 0x1p53, "a step's metrics need its number, from 1, not ", step);
  return static_cast<int64_t>(step);
}

void remember(std::deque<double>& recent, double value, int64_t most) {
  recent.push_back(value);
  if (std::ssize(recent) > most) {
    recent.pop_front();
  }
}

double mean(const std::deque<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

std::string rounded(double value, int digits = 3) {
  return str(std::setprecision(digits), value);
}

std::string percent(double share) {
  return str(std::fixed, std::setprecision(0), 100 * share, "%");
}

std::string change(double from, double to) {
  return str("from ", rounded(from), " to ", rounded(to));
}

}  // namespace

void Trend::add(double value) {
  if (first_) {
    squared_changes_ += (value - recent_.back()) * (value - recent_.back());
  } else {
    first_ = value;
  }
  remember(recent_, value, window_);
  if (++count_ == window_) {
    early_ = peak_ = mean(recent_);
  } else if (count_ > window_) {
    peak_ = std::max(peak_, mean(recent_));
  }
}

std::optional<Trend::Fall> Trend::fall() const {
  if (count_ <= window_) {
    return std::nullopt;
  }
  const auto count = static_cast<double>(count_);
  const double understated = 1 + HealthWatch::kWindow / count;  // as a few steps can show it
  const double noise = std::sqrt(squared_changes_ / (2 * (count - 1))) * understated;
  const double chance = kStandardErrors * noise * std::sqrt(2 / static_cast<double>(window_));
  const double least = std::max({chance, (peak_ - early_) / 2, std::abs(peak_) / 10});
  const double now = mean(recent_);
  return peak_ - now > least ? std::optional(Fall{peak_, now}) : std::nullopt;
}

std::vector<std::string> HealthWatch::add(const StepMetrics& line) {
  const int64_t step = step_of(line);
  record(line);
  std::vector<std::string> added;
  for (const auto& finding : {lost_ground(line), lost_signal(line), lost_steering()}) {
    if (finding && step >= quiet_until_[finding->kind]) {
      quiet_until_[finding->kind] = std::max(4 * step, step + 4 * kWindow);
      added.push_back(str("Step ", step, ": ", finding->text));
    }
  }
  warnings_.insert(warnings_.end(), added.begin(), added.end());
  return added;
}

void HealthWatch::record(const StepMetrics& line) {
  const bool flat = figure(line, "flat_groups") >= figure(line, "groups", kInfinity);
  const bool untrained = figure(line, "tokens") == 0;
  flat_steps_ = flat ? flat_steps_ + 1 : 0;
  masked_steps_ = untrained && figure(line, "truncated") == 1 ? masked_steps_ + 1 : 0;
  for (const auto& [name, value] : line) {
    // Where no reward pulls, any regularizer has the whole gradient.
    const bool idle = name.ends_with("_share") ? flat : name == "entropy" && untrained;
    if (std::isfinite(value) && !idle) {
      remember(recent_[name], value, kWindow);
    }
  }

  if (const double score = figure(line, "reward", -figure(line, "loss")); std::isfinite(score)) {
    for (Trend& trend : trends_) {
      trend.add(score);
    }
  }
  if (const std::optional<double> entropy = recent_mean("entropy")) {
    entropy_ = recent_["entropy"].back();
    lowest_entropy_ = std::min(lowest_entropy_, *entropy);
    highest_entropy_ = std::max(highest_entropy_, *entropy);
  }
  for (const auto& [name, step] :
       {std::pair{"initial_eval_loss", int64_t{0}}, {"eval_loss", step_of(line)}}) {
    if (const double loss = figure(line, name, kInfinity); loss < lowest_held_out_) {
      lowest_held_out_ = loss;
      lowest_held_out_step_ = step;
    }
  }
}

std::optional<HealthWatch::Finding> HealthWatch::lost_ground(const StepMetrics& line) const {
  for (const Trend& trend : trends_) {
    const std::optional<Trend::Fall> fall = trend.fall();
    if (fall && line.contains("reward")) {
      return Finding{"collapse", str("the reward has collapsed, ", change(fall->from, fall->to),
                                     ".", kCause, cause_of_collapse())};
    }
    if (fall) {
      return Finding{"collapse", str("the loss has diverged, ", change(-fall->from, -fall->to), ".",
                                     kCause, "--learning-rate is too high.")};
    }
  }
  if (const double loss = figure(line, "eval_loss"); loss > kOverfit * lowest_held_out_ + 0.01) {
    return Finding{"overfit",
                   str("the held-out loss has risen, from ", rounded(lowest_held_out_), " at step ",
                       lowest_held_out_step_, " to ", rounded(loss), ".", kCause,
                       "overfitting. Take fewer steps, or lower --learning-rate.")};
  }
  return std::nullopt;
}

std::optional<HealthWatch::Finding> HealthWatch::lost_signal(const StepMetrics& line) const {
  const int64_t enough = std::min(kWindow, step_of(line));
  if (flat_steps_ >= enough) {
    const double reward = figure(line, "reward");
    return Finding{
        "flat", str("all samples of each group got the same reward (mean ", rounded(reward, 4),
                    "), so there is nothing to learn from.", kCause, cause_of_no_signal(reward))};
  }
  if (masked_steps_ >= enough) {
    return Finding{"masked", "nothing was trained, since " +
                                 truncation().value_or("every episode was cut short.")};
  }
  return std::nullopt;
}

std::optional<HealthWatch::Finding> HealthWatch::lost_steering() const {
  const auto shares = recent_.find("policy_share");
  const std::optional<std::string> term = regularizer_above(kDominant);
  if (shares == recent_.end() || std::ssize(shares->second) < kWindow || !term) {
    return std::nullopt;
  }
  return Finding{"regularizer", "the reward no longer steers training: " + *term};
}

std::string HealthWatch::cause_of_collapse() const {
  if (const std::optional<std::string> term = regularizer_above(kSuspect)) {
    return *term;
  }
  if (entropy_ && *entropy_ > std::max(2 * lowest_entropy_, lowest_entropy_ + 1)) {
    return str("entropy has exploded, ", change(lowest_entropy_, *entropy_),
               ", so replies are turning into noise. Lower --learning-rate.");
  }
  return degeneration().value_or(
      "updates are too large. Lower --learning-rate, or raise --prompts.");
}

std::string HealthWatch::cause_of_no_signal(double reward) const {
  if (reward > trends_[0].first().value_or(kInfinity)) {
    return "the task is learned, or the model has settled on one answer. Make it harder.";
  }
  return degeneration().value_or("the task is too hard or too easy, or the reward is constant.") +
         " If the model always fails, warm-start it with sft and --adapter.";
}

std::optional<std::string> HealthWatch::regularizer_above(double share) const {
  const double kl = recent_mean("kl_share").value_or(0);
  const double entropy = recent_mean("entropy_share").value_or(0);
  if (std::max(kl, entropy) <= share) {
    return std::nullopt;
  }
  const bool by_kl = kl >= entropy;
  return str(by_kl ? "the KL term" : "the entropy bonus", " is ", percent(std::max(kl, entropy)),
             " of the gradient. Lower ", by_kl ? "--kl" : "--entropy", ", or set it to 0.");
}

std::optional<std::string> HealthWatch::degeneration() const {
  if (entropy_ && *entropy_ < std::max(highest_entropy_ / 10, 0.01)) {
    return str("entropy has vanished (", rounded(*entropy_, 2),
               "), so all samples are alike. Lower --learning-rate, or raise --temperature.");
  }
  return truncation();
}

std::optional<std::string> HealthWatch::truncation() const {
  const double share = recent_mean("truncated").value_or(0);
  if (share <= 0.5) {
    return std::nullopt;
  }
  return percent(share) + " of episodes are cut short. Raise --reply-tokens or --max-length.";
}

std::optional<double> HealthWatch::recent_mean(const std::string& name) const {
  const auto found = recent_.find(name);
  return found == recent_.end() ? std::nullopt : std::optional(mean(found->second));
}

}  // namespace nybble
