#include "train/sft.h"

#include <algorithm>
#include <numeric>

namespace nybble {
namespace {

SftMetrics count_targets(std::span<const Example> examples) {
  SftMetrics metrics;
  for (const Example& example : examples) {
    metrics.tokens += std::ssize(example.targets);
  }
  require(metrics.tokens > 0, "none of the ", examples.size(), " examples has a token to train");
  return metrics;
}

ScoreCallback mean_loss(SftMetrics& metrics) {
  return [&metrics](size_t, TargetScores scores, TargetGradients gradients) {
    const double weight = -1 / static_cast<double>(metrics.tokens);
    metrics.loss += weight * std::accumulate(scores.logprobs.begin(), scores.logprobs.end(), 0.0);
    std::ranges::fill(gradients.logprobs, static_cast<float>(weight));
  };
}

}  // namespace

SftMetrics sft_gradients(Trainer& trainer, std::span<const Example> examples) {
  SftMetrics metrics = count_targets(examples);
  trainer.compute_gradients(examples, 1, mean_loss(metrics));
  return metrics;
}

SftMetrics sft_step(Trainer& trainer, std::span<const Example> examples, float learning_rate) {
  SftMetrics metrics = sft_gradients(trainer, examples);
  metrics.gradient_norm = trainer.update(learning_rate);
  return metrics;
}

double sft_loss(const Trainer& trainer, std::span<const Example> examples) {
  SftMetrics metrics = count_targets(examples);
  visit_scores(trainer.model(), examples, trainer.scoring(), nullptr, mean_loss(metrics));
  return metrics.loss;
}

}  // namespace nybble
