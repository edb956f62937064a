#include "format/pruning_record.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "format/files.h"
#include "format/settings.h"

namespace nybble {
namespace {

constexpr const char* kFormat = "nybble-pruning";
constexpr int64_t kVersion = 1;

}  // namespace

std::optional<PruningRecord> read_pruning_record(const std::filesystem::path& folder) {
  if (!is_present(folder / kPruningRecordFile)) {
    return std::nullopt;
  }
  const Settings file(folder / kPruningRecordFile);
  if (!file.is_text("format") || file.text("format", "") != kFormat) {
    return std::nullopt;  // another tool's file of the same name
  }
  file.check(file.integer("version", 0) == kVersion, "version", "this nybble reads version ",
             kVersion);
  PruningRecord record{.source_experts = file.integer("source_experts", 0)};
  const Settings layers = file.object("kept");
  for (const std::string& key : layers.keys()) {
    int64_t layer = -1;
    const char* end = std::from_chars(key.data(), key.data() + key.size(), layer).ptr;
    layers.check(layer >= 0 && end == key.data() + key.size(), key, "the key is no layer's number");
    const std::vector<int64_t> kept = layers.integers(key);
    layers.check(!kept.empty() && kept.front() >= 0 && kept.back() < record.source_experts &&
                     std::ranges::adjacent_find(kept, std::greater_equal()) == kept.end(),
                 key, "expected rising numbers below source_experts");
    record.kept[layer] = kept;
  }
  return record;
}

void write_pruning_record(const std::filesystem::path& folder, const PruningRecord& record) {
  Json kept = Json::object();
  for (const auto& [layer, experts] : record.kept) {
    kept[std::to_string(layer)] = experts;
  }
  write_json(folder / kPruningRecordFile, {{"format", kFormat},
                                           {"version", kVersion},
                                           {"source_experts", record.source_experts},
                                           {"kept", kept}});
}

}  // namespace nybble
