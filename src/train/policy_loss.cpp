#include "train/policy_loss.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace nybble {
namespace {

constexpr double kDeviationFloor = 1e-4;

}  // namespace

PolicyLoss PolicyLoss::named(std::string_view algorithm) {
  if (algorithm == "dapo") {
    return {.averaging = Averaging::tokens, .clip_high = 0.28, .mask_truncated = true};
  }
  if (algorithm == "dr-grpo") {
    return {.scale_advantages = false, .averaging = Averaging::constant};
  }
  if (algorithm == "gspo") {
    return {.episode_ratio = true, .clip_low = 3e-4, .clip_high = 4e-4};
  }
  if (algorithm == "cispo") {
    return {.averaging = Averaging::tokens, .clip_weight = true, .clip_low = 1, .clip_high = 4};
  }
  require(algorithm == "grpo", "unknown algorithm '", algorithm,
          "': choose grpo, dapo, dr-grpo, gspo or cispo");
  return {};
}

void PolicyLoss::check() const {
  require(clip_low > 0 && clip_low <= 1, "the lower clip must be above 0 and at most 1, not ",
          clip_low);
  require(clip_high > 0, "the higher clip must be positive, not ", clip_high);
  require(std::isfinite(kl) && kl >= 0, "the KL coefficient cannot be ", kl);
  require(std::isfinite(entropy), "the entropy coefficient cannot be ", entropy);
  require(averaging != Averaging::constant || max_tokens > 0,
          "averaging by a constant needs max_tokens, the limit on an episode's sampled tokens");
  require(correction_low >= 0 && correction_low <= 1 && correction_high >= 1,
          "the importance correction's bounds must lie on either side of 1, not at ",
          correction_low, " and ", correction_high);
}

std::vector<double> PolicyLoss::advantages(std::span<const double> rewards) const {
  require(rewards.size() >= 2, "the episodes of a group are compared, so it needs at least 2, not ",
          rewards.size());
  const double origin = rewards.front();
  const auto size = static_cast<double>(rewards.size());
  double mean = 0;
  for (const double reward : rewards) {
    require(std::isfinite(reward), "an episode's reward is ", reward);
    mean += (reward - origin) / size;
  }
  std::vector<double> centred;
  double squares = 0;
  for (const double reward : rewards) {
    centred.push_back(reward - origin - mean);
    squares += centred.back() * centred.back();
  }
  for (double& value : centred) {
    value /= scale_advantages ? std::sqrt(squares / (size - 1)) + kDeviationFloor : 1;
  }
  return centred;
}

LossTerm PolicyLoss::policy_term(double log_ratio, double logprob, double advantage) const {
  const double ratio = std::exp(log_ratio);
  const double bounded = std::clamp(ratio, 1 - clip_low, 1 + clip_high);
  if (clip_weight) {
    return {-bounded * advantage * logprob, -bounded * advantage, bounded != ratio};
  }
  if (bounded * advantage < ratio * advantage) {
    return {-bounded * advantage, 0, true};
  }
  return {-ratio * advantage, -ratio * advantage};
}

double PolicyLoss::correction_for(double gap) const {
  if (correction == Correction::none) {
    return 1;
  }
  const double weight = std::exp(gap);
  const double bounded = std::clamp(weight, correction_low, correction_high);
  return correction == Correction::mask && bounded != weight ? 0 : bounded;
}

LossTerm PolicyLoss::divergence_term(double logprob, double reference) {
  const double difference = reference - logprob;
  return {std::expm1(difference) - difference, -std::expm1(difference)};
}

}  // namespace nybble
