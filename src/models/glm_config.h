#pragma once

#include "format/settings.h"
#include "models/config.h"

namespace nybble {

bool is_glm_family(const std::string& model_type);

/// Adds the attention, the indexer and the mixture to a config that has its common sizes.
void read_glm_config(const Settings& file, ModelConfig& config);

}  // namespace nybble
