#pragma once

#include <functional>
#include <span>
#include <vector>

#include "models/model.h"

namespace nybble {

/// A whole sequence, and which of its tokens are to be predicted.
struct Example {
  std::vector<Token> tokens;
  std::vector<int32_t> targets;  ///< rising positions, from 1 up

  /// An example whose targets are its tokens from position `first` on.
  static Example from(std::vector<Token> tokens, int64_t first);
};

/// One example's figures, an entry for each of its targets.
struct TargetScores {
  std::span<const float> logprobs;
  std::span<const float> entropies;
};

/// A loss's derivatives by those figures. They start as zeros.
struct TargetGradients {
  std::span<float> logprobs;
  std::span<float> entropies;
};

using ScoreCallback = std::function<void(size_t example, TargetScores, TargetGradients)>;

struct ScoringOptions {
  const Adapter* adapter = nullptr;
  float temperature = 1;
  int64_t batch_tokens = 4096;  ///< packed into one pass; a longer example has a pass to itself
  /// Whether the loss has derivatives by the entropies, which cost another product with the head.
  bool entropy_gradients = false;
};

/// Scores the examples in packed batches, and calls `visit` on each one that has targets. With a
/// tape, it then passes back the derivatives that `visit` wrote.
void visit_scores(const Model& model, std::span<const Example> examples,
                  const ScoringOptions& options, Tape* tape, const ScoreCallback& visit);

/// The log-probabilities of each example's targets.
std::vector<std::vector<float>> score(const Model& model, std::span<const Example> examples,
                                      const ScoringOptions& options);

}  // namespace nybble
