#include "train/episode.h"

#include <algorithm>
#include <cmath>

namespace nybble {
namespace {

bool continues(const std::vector<Token>& prompt, const std::vector<Token>& earlier) {
  return prompt.size() >= earlier.size() &&
         std::equal(earlier.begin(), earlier.end(), prompt.begin());
}

}  // namespace

std::vector<Trajectory> trajectories_of(const Episode& episode) {
  std::vector<Trajectory> trajectories;
  for (const auto& [prompt, completion] : episode.turns) {
    require(!prompt.empty() && completion.tokens.size() == completion.logprobs.size(),
            "a turn needs a prompt, and a log-probability for each sampled token");
    require(std::ranges::all_of(completion.logprobs, [](float x) { return std::isfinite(x); }),
            "a sampled token's log-probability is not finite");
    if (completion.tokens.empty()) {
      continue;
    }
    if (trajectories.empty() || !continues(prompt, trajectories.back().example.tokens)) {
      trajectories.emplace_back();
    }
    auto& [example, sampled] = trajectories.back();
    example.tokens = prompt;
    for (const Token token : completion.tokens) {
      example.targets.push_back(static_cast<int32_t>(example.tokens.size()));
      example.tokens.push_back(token);
    }
    sampled.insert(sampled.end(), completion.logprobs.begin(), completion.logprobs.end());
  }
  return trajectories;
}

}  // namespace nybble
