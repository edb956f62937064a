#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "nn/tensor_table.h"

namespace nybble {

/// What a model's folder holds besides its config and the weights that were read. Names are
/// relative to the folder.
struct OtherFiles {
  std::vector<std::string> companions;  ///< the tokenizer, templates and so on: a copy keeps them
  std::vector<std::string> unrelated;   ///< weights in other files, and other folders
};

OtherFiles list_other_files(const Checkpoint& checkpoint, const TensorTable& table);

/// Copies contents, not links: a Hugging Face cache's links lead nowhere from another folder.
void copy_files(const std::filesystem::path& from, const std::vector<std::string>& names,
                const std::filesystem::path& to);

/// Writes `source`'s config.json into `folder` with ModelOpt's NVFP4 settings, and
/// hf_quant_config.json beside it.
void write_modelopt_configs(const std::filesystem::path& source,
                            const std::vector<std::string>& exclusions,
                            const std::filesystem::path& folder);

}  // namespace nybble
