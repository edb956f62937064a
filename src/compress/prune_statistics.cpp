#include "compress/prune_statistics.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/random.h"
#include "format/settings.h"

namespace nybble {
namespace {

constexpr const char* kFormat = "nybble-expert-statistics";
constexpr int64_t kVersion = 1;  ///< it also fixes how a fingerprint is made
constexpr int64_t kSampleBytes = 1024;

bool is_router(const std::string& name) {
  return name.find(".mlp.gate.") != std::string::npos || name.find(".router.") != std::string::npos;
}

void read_layers(const Json& layers, ExpertStatistics& statistics) {
  for (const Json& entry : layers) {
    statistics.layers[entry.at("layer").get<int64_t>()] = {
        .tokens = entry.at("tokens").get<std::vector<int64_t>>(),
        .saliency = entry.at("saliency").get<std::vector<double>>()};
  }
}

}  // namespace

std::string model_fingerprint(const MixtureConfig& mixture, const TensorMap& tensors) {
  const RouterRule& rule = mixture.rule;
  uint64_t hash = named_seed(0, str(mixture.experts, " ", rule.top_k, " ", rule.sigmoid, " ",
                                    rule.normalize, " ", rule.groups, " ", rule.kept_groups));
  for (const auto& [name, tensor] : tensors) {
    const int64_t bytes = is_router(name) ? tensor.bytes() : std::min(tensor.bytes(), kSampleBytes);
    const std::byte* middle = tensor.data + (tensor.bytes() - bytes) / 2;
    hash = named_seed(hash, name + " " + tensor.description());
    hash = named_seed(hash, {reinterpret_cast<const char*>(middle), static_cast<size_t>(bytes)});
    tensor.release();
  }
  return str(std::hex, hash);
}

ExpertStatistics read_statistics(const std::filesystem::path& path, const std::string& model,
                                 int64_t experts) {
  const std::filesystem::path file = is_directory(path) ? path / kStatisticsFile : path;
  require(is_present(file), file.string(),
          " does not exist: statistics are saved by a run of prune with --data");
  const Settings header(file);
  header.check(header.text("format", "") == kFormat, "format", "expected ", kFormat);
  header.check(header.integer("version", 0) == kVersion, "version", "this nybble reads version ",
               kVersion);
  require(header.text("model", "") == model, file.string(),
          " was measured on another model: give MODEL as it was before pruning, or leave out "
          "--statistics to measure this one");

  ExpertStatistics statistics{.model = model,
                              .sequences = header.integer("sequences", 0),
                              .tokens = header.integer("tokens", 0)};
  try {
    read_layers(read_json(file).at("layers"), statistics);
  } catch (const Json::exception& error) {
    fail(file.string(), " is damaged: ", error.what());
  }
  const auto is_sound = [&](const auto& values) {
    return std::ssize(values) == experts && std::ranges::min(values) >= 0;
  };
  for (const auto& [index, layer] : statistics.layers) {
    require(is_sound(layer.tokens) && is_sound(layer.saliency), file.string(),
            " is damaged: layer ", index, " needs ", experts,
            " counts and as many saliencies, none negative");
  }
  return statistics;
}

void write_statistics(const std::filesystem::path& file, const ExpertStatistics& statistics) {
  Json layers = Json::array();
  for (const auto& [index, layer] : statistics.layers) {
    layers.push_back({{"layer", index}, {"tokens", layer.tokens}, {"saliency", layer.saliency}});
  }
  write_json(file, {{"format", kFormat},
                    {"version", kVersion},
                    {"model", statistics.model},
                    {"sequences", statistics.sequences},
                    {"tokens", statistics.tokens},
                    {"layers", layers}});
}

}  // namespace nybble
