#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "nn/tensor_table.h"

namespace nybble {

/// What a model's folder holds: the JSON object of docs/checkpoints.md. A config that cannot be
/// read is an error; whatever is wrong with the weights is listed in the result.
std::string inspect_checkpoint(const std::filesystem::path& folder);

/// A role as reports spell it.
std::string_view role_name(Role role);

}  // namespace nybble
