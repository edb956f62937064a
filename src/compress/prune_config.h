#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "format/pruning_record.h"

namespace nybble {

/// Writes `source`'s config.json, and its hf_quant_config.json if it has one, into `folder`, with
/// the record's number of experts. Quantization settings that name particular experts follow them
/// to their new numbers. `modules` are the source's, for the settings that are patterns.
void write_pruned_configs(const std::filesystem::path& source, const std::set<std::string>& modules,
                          const PruningRecord& record, const std::filesystem::path& folder);

}  // namespace nybble
