#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "compress/layer_pass.h"
#include "compress/prune_statistics.h"

namespace nybble {

/// Runs the model on `sequences`, a layer at a time, and watches its own routing. `options.work`
/// must be given, and `options.job` is the model's fingerprint: an interrupted call goes on from
/// its last whole layer. With `prediction_layer`, the first prediction layer is measured too.
ExpertStatistics measure_experts(const std::filesystem::path& folder,
                                 const std::vector<std::vector<Token>>& sequences,
                                 bool prediction_layer, const LayerPassOptions& options);

/// Runs the pass's next layer, or after the last the prediction layer, on each of `ranks`.
/// `on_batch` is optional, and may throw to cancel.
LayerStatistics measure_next_experts(LayerPass& pass, const Communicator& ranks,
                                     const std::function<void()>& on_batch = {});

}  // namespace nybble
