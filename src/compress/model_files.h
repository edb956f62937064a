#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "nn/tensor_table.h"

namespace nybble {

/// A checkpoint with all that a copy of it must keep: some hold their prediction layer in a file
/// that the index does not list.
Checkpoint open_source(const std::filesystem::path& folder, const TensorTable& table);

/// What a model's folder holds besides its config and the weights that were read. Names are
/// relative to the folder.
struct OtherFiles {
  std::vector<std::string> companions;  ///< the tokenizer, templates and so on: a copy keeps them
  std::vector<std::string> unrelated;   ///< weights in other files, and other folders
};

/// Reports (nybble-*) and a training run's records describe one checkpoint, and are in neither
/// list.
OtherFiles list_other_files(const Checkpoint& checkpoint);

/// Copies contents, not links: a Hugging Face cache's links lead nowhere from another folder.
void copy_files(const std::filesystem::path& from, const std::vector<std::string>& names,
                const std::filesystem::path& to);

}  // namespace nybble
