#include "train/grpo.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

namespace nybble {
namespace {

constexpr double kDeviationFloor = 1e-4;

/// The loss is linear in each turn's weight, so turns that are the same in every way are run once,
/// with their weights summed. Clipping treats the two signs of the advantage differently.
struct TurnWeights {
  const Turn* turn = nullptr;
  double share = 0;   ///< Σ 1 / (N T_i)
  double better = 0;  ///< Σ A_i / (N T_i), over positive advantages
  double worse = 0;   ///< and over negative ones
};

class DistinctTurns {
 public:
  void add(const Episode& episode, double share, double advantage) {
    for (const Turn& turn : episode.turns) {
      const auto [place, fresh] = places_.try_emplace(&turn, weights_.size());
      if (fresh) {
        weights_.push_back({&turn});
      }
      TurnWeights& weights = weights_[place->second];
      weights.share += share;
      (advantage > 0 ? weights.better : weights.worse) += share * advantage;
    }
  }

  const TurnWeights& operator[](size_t index) const { return weights_[index]; }

  std::vector<Example> examples() const {
    std::vector<Example> examples;
    examples.reserve(weights_.size());
    for (const TurnWeights& weights : weights_) {
      const auto& [prompt, completion] = *weights.turn;
      std::vector<Token> tokens = prompt;
      tokens.insert(tokens.end(), completion.tokens.begin(), completion.tokens.end());
      examples.push_back(Example::from(std::move(tokens), std::ssize(prompt)));
    }
    return examples;
  }

 private:
  struct ByContent {
    bool operator()(const Turn* a, const Turn* b) const {
      return std::tie(a->prompt, a->completion.tokens, a->completion.logprobs) <
             std::tie(b->prompt, b->completion.tokens, b->completion.logprobs);
    }
  };

  std::map<const Turn*, size_t, ByContent> places_;
  std::vector<TurnWeights> weights_;
};

int64_t sampled_tokens(const Episode& episode) {
  int64_t count = 0;
  for (const auto& [prompt, completion] : episode.turns) {
    require(!prompt.empty() && completion.tokens.size() == completion.logprobs.size(),
            "a turn needs a prompt, and a log-probability for each sampled token");
    count += std::ssize(completion.tokens);
  }
  return count;
}

std::vector<double> advantages(const Group& group) {
  require(group.size() >= 2, "GRPO compares the episodes of a group, so it needs at least 2, not ",
          group.size());
  // Measured from the first reward, so that equal rewards give exact zeros.
  const double origin = group.front().reward;
  const auto size = static_cast<double>(group.size());
  double mean = 0;
  for (const Episode& episode : group) {
    require(std::isfinite(episode.reward), "an episode's reward is ", episode.reward);
    mean += (episode.reward - origin) / size;
  }
  std::vector<double> centred;
  double squares = 0;
  for (const Episode& episode : group) {
    centred.push_back(episode.reward - origin - mean);
    squares += centred.back() * centred.back();
  }
  for (double& value : centred) {
    value /= std::sqrt(squares / (size - 1)) + kDeviationFloor;
  }
  return centred;
}

DistinctTurns weigh_turns(std::span<const Group> groups, GrpoMetrics& metrics) {
  double episodes = 0;
  for (const Group& group : groups) {
    episodes += static_cast<double>(group.size());
  }
  DistinctTurns turns;
  for (const Group& group : groups) {
    const std::vector<double> advantage = advantages(group);
    metrics.flat_groups += std::ranges::all_of(advantage, [](double a) { return a == 0; }) ? 1 : 0;
    for (size_t index = 0; index < group.size(); ++index) {
      const int64_t tokens = sampled_tokens(group[index]);
      metrics.tokens += tokens;
      metrics.reward += group[index].reward / episodes;
      if (tokens > 0) {
        turns.add(group[index], 1 / (episodes * static_cast<double>(tokens)), advantage[index]);
      }
    }
  }
  require(metrics.tokens > 0, "the episodes hold no sampled token to train");
  return turns;
}

/// A term of one token's loss, and its derivative by the token's log-probability.
struct LossTerm {
  double value = 0;
  double slope = 0;
};

LossTerm policy_term(double log_ratio, const TurnWeights& weights, double clip) {
  const double ratio = std::exp(log_ratio);
  const double high = 1 + clip;
  const double low = 1 - clip;
  const double unclipped =
      (ratio <= high ? weights.better : 0) + (ratio >= low ? weights.worse : 0);
  return {-(weights.better * std::min(ratio, high) + weights.worse * std::max(ratio, low)),
          -unclipped * ratio};
}

LossTerm divergence_term(double logprob, double reference) {
  const double difference = reference - logprob;
  return {std::expm1(difference) - difference, -std::expm1(difference)};
}

}  // namespace

GrpoMetrics grpo_gradients(Trainer& trainer, std::span<const Group> groups,
                           const GrpoOptions& options) {
  require(options.clip > 0, "clip must be positive, not ", options.clip);
  require(options.kl >= 0, "the KL coefficient cannot be ", options.kl);
  require(std::isfinite(options.entropy), "the entropy coefficient cannot be ", options.entropy);
  GrpoMetrics metrics;
  const DistinctTurns turns = weigh_turns(groups, metrics);
  const std::vector<Example> examples = turns.examples();

  std::vector<std::vector<float>> reference;
  if (options.kl > 0) {
    ScoringOptions scoring = trainer.scoring(options.temperature);
    scoring.adapter = options.reference;
    reference = score(trainer.model(), examples, scoring);
  }

  const auto loss = [&](size_t index, TargetScores scores, TargetGradients gradients) {
    const TurnWeights& weights = turns[index];
    for (size_t token = 0; token < scores.logprobs.size(); ++token) {
      const double logprob = scores.logprobs[token];
      const double gap = logprob - weights.turn->completion.logprobs[token];
      const LossTerm policy = policy_term(gap, weights, options.clip);
      const LossTerm kl =
          reference.empty() ? LossTerm() : divergence_term(logprob, reference[index][token]);
      gradients.logprobs[token] =
          static_cast<float>(policy.slope + options.kl * weights.share * kl.slope);
      gradients.entropies[token] = static_cast<float>(-options.entropy * weights.share);

      metrics.loss += policy.value;
      metrics.kl += weights.share * kl.value;
      metrics.entropy += weights.share * scores.entropies[token];
      metrics.logprob_gap = std::max(metrics.logprob_gap, std::abs(gap));
    }
  };
  trainer.compute_gradients(examples, options.temperature, loss, options.entropy != 0);
  metrics.loss += options.kl * metrics.kl - options.entropy * metrics.entropy;
  return metrics;
}

GrpoMetrics grpo_step(Trainer& trainer, std::span<const Group> groups, float learning_rate,
                      const GrpoOptions& options) {
  GrpoMetrics metrics = grpo_gradients(trainer, groups, options);
  metrics.gradient_norm = trainer.update(learning_rate);
  return metrics;
}

}  // namespace nybble
