#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "models/config.h"

namespace nybble {

/// What experts are ranked by.
enum class PruneMethod : uint8_t {
  reap,       ///< the mean, over an expert's tokens, of its gate times its output's norm
  frequency,  ///< how many tokens are routed to it
  random,
};

PruneMethod prune_method_named(const std::string& name);
std::string name_of(PruneMethod method);

/// Fails unless the router can work with `keep` experts, and they are fewer than it has.
void check_keep(const MixtureConfig& mixture, int64_t keep);

/// The `keep` experts with the highest scores, rising; ties go to the lower number. Each of the
/// router's `groups` keeps an equal share, so every survivor stays in its group.
std::vector<int64_t> best_experts(std::span<const double> scores, int64_t keep, int64_t groups);

}  // namespace nybble
