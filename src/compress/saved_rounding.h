#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>

#include "compress/recipe.h"
#include "compress/rounding.h"
#include "format/safetensors.h"

namespace nybble {

/// Writes what `round` gives for each set, in turn, to a file that appears whole or not at all.
void save_rounding(const std::filesystem::path& file, std::span<const FusedSet> sets,
                   const std::function<RoundedSet(const FusedSet&)>& round);

/// Nothing if the file was not given this set.
std::optional<RoundedSet> read_rounding(const SafetensorsFile& file, const FusedSet& set);

}  // namespace nybble
