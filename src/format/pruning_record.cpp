#include "format/pruning_record.h"

#include <nlohmann/json.hpp>

#include "format/files.h"
#include "format/json.h"

namespace nybble {
namespace {

constexpr const char* kFormat = "nybble-pruning";
constexpr int64_t kVersion = 1;

}  // namespace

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
