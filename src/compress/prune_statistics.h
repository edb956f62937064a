#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "format/safetensors.h"
#include "models/config.h"

namespace nybble {

constexpr const char* kStatisticsFile = "nybble-expert-statistics.json";

/// An entry for each expert of one layer.
struct LayerStatistics {
  std::vector<int64_t> tokens;   ///< routed to it
  std::vector<double> saliency;  ///< their mean of gate times output norm; zero with no tokens
};

/// What a pass over calibration data saw of a model's experts.
struct ExpertStatistics {
  std::string model;  ///< its fingerprint
  int64_t sequences = 0;
  int64_t tokens = 0;
  std::map<int64_t, LayerStatistics> layers;
};

/// Tells a model from another wherever it is kept and however it is sharded. It covers the routing
/// rule, every tensor's name, type and shape, all of the routers, and a sample of each other
/// tensor.
std::string model_fingerprint(const MixtureConfig& mixture, const TensorMap& tensors);

/// From the file, or from the folder of a pruned model. Every layer must have `experts` entries,
/// and the fingerprint must be `model`.
ExpertStatistics read_statistics(const std::filesystem::path& path, const std::string& model,
                                 int64_t experts);
void write_statistics(const std::filesystem::path& file, const ExpertStatistics& statistics);

}  // namespace nybble
