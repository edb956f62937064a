#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "format/json.h"
#include "nn/tensor_table.h"

namespace nybble {

/// One kind of fault that would stop a serving engine from loading a checkpoint, or make it compute
/// something else. docs/reference/checkpoints.md lists the kinds.
struct Finding {
  std::string kind;
  std::string engines;  ///< "SGLang", "vLLM" or "SGLang and vLLM"
  int64_t count = 0;
  std::string message;  ///< about the first case
};

/// Reads `folder`'s configs, the tensors' headers, and single scales. Any model type will do:
/// `table` is null for one that nybble does not know. Without a `checkpoint`, the table's layers
/// are taken to be stored as the config's author meant.
std::vector<Finding> check_for_engines(const std::filesystem::path& folder,
                                       const Checkpoint* checkpoint, const TensorTable* table);

Json describe_findings(const std::vector<Finding>& findings);

}  // namespace nybble
