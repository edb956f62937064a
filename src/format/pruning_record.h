#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <vector>

namespace nybble {

constexpr const char* kPruningRecordFile = "pruning.json";

/// Which of its source's experts a pruned checkpoint holds.
struct PruningRecord {
  int64_t source_experts = 0;
  /// For each layer with experts, prediction layers included: the source's number of each, rising.
  std::map<int64_t, std::vector<int64_t>> kept;
};

void write_pruning_record(const std::filesystem::path& folder, const PruningRecord& record);

}  // namespace nybble
