#pragma once

// What the readers of every family's config.json share.

#include "format/settings.h"
#include "models/config.h"

namespace nybble {

/// A dimension of a weight, which must hold whole NVFP4 blocks.
int64_t read_width(const Settings& file, const std::string& key, int64_t fallback);

/// Fails unless the router's rule can choose among the mixture's experts.
void check_router(const Settings& file, const MixtureConfig& mixture);

}  // namespace nybble
