#pragma once

// What the readers of every family's config.json share.

#include "format/settings.h"
#include "models/config.h"

namespace nybble {

// No product of sizes within these limits overflows, and no table made from them is large.
constexpr int64_t kMostLayers = 10'000;
constexpr int64_t kLargestVocabulary = int64_t{1} << 24;
constexpr int64_t kLargestWidth = int64_t{1} << 20;
constexpr int64_t kMostHeads = 4096;
constexpr int64_t kMostSharedExperts = 256;
constexpr int64_t kMostExperts = int64_t{1} << 18;  ///< in all layers together

/// A dimension of a weight, which must hold whole NVFP4 blocks.
int64_t read_width(const Settings& file, const std::string& key, int64_t fallback);

/// Fails unless the router's rule can choose among the mixture's experts, or if they are too many.
void check_router(const Settings& file, const MixtureConfig& mixture);

}  // namespace nybble
