#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "nn/tensor_table.h"

namespace nybble {

/// What a model's folder holds: the JSON object of docs/reference/checkpoints.md. Whatever is wrong
/// with the config or the weights is listed there; it is an error only if neither can be read.
/// Unless `all_scales` is set, block scales are read only if that is quick.
std::string inspect_checkpoint(const std::filesystem::path& folder, bool all_scales = false);

/// A role as reports spell it.
std::string_view role_name(Role role);

}  // namespace nybble
