#pragma once

// Telling whether a rollout server has the trainer's model.

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "models/model.h"

namespace nybble {

/// Of the config, every tensor's name, type and shape, and a sample of the weights' bytes. It
/// guards against mistakes, and does not depend on the folder's name or its division into files.
std::string checkpoint_digest(const std::filesystem::path& folder);

/// For a server that reports no digest: a text that it must score about as the model does.
class Probe {
 public:
  /// Between tokens' log-probabilities, on average. It leaves room for other kernels' rounding.
  static constexpr double kLargestGap = 0.5;

  /// `logprobs` are the base model's, of each token after the first.
  Probe(std::vector<Token> tokens, std::vector<float> logprobs);

  /// For /generate.
  std::string body() const;
  /// How the reply shows another model, or nothing if it does not.
  std::string difference(std::string_view reply) const;

 private:
  std::vector<Token> tokens_;
  std::vector<float> logprobs_;
};

}  // namespace nybble
