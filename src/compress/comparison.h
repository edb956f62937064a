#pragma once

#include "compress/layer_pass.h"
#include "engine/divergence.h"

namespace nybble {

/// KL(reference || candidate) and the losses, on every token but each sequence's first. The
/// checkpoints run in turn, a layer at a time, so neither has to fit in memory.
DivergenceSummary compare_checkpoints(const std::filesystem::path& reference,
                                      const std::filesystem::path& candidate,
                                      const std::vector<std::vector<Token>>& sequences,
                                      const LayerPassOptions& options);

}  // namespace nybble
