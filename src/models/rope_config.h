#pragma once

#include <cstdint>

#include "format/settings.h"
#include "models/config.h"

namespace nybble {

/// The rotation of `dim` dimensions that a config.json asks for, in its old or new spelling.
RopeConfig read_rope_config(const Settings& config, int64_t dim, int64_t max_positions);

/// The longest sequence. A config may add YaRN and leave `max_positions` as it was before.
int64_t extended_positions(const Settings& config, int64_t max_positions);

/// What a scaled rotation multiplies latent attention's softmax scale by.
double latent_softmax_gain(const Settings& config);

}  // namespace nybble
