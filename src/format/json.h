#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace nybble {

/// Keeps keys in their order, so that a rewritten config differs only where it must.
using Json = nlohmann::ordered_json;

/// Errors name the file, and for bad syntax the place.
Json read_json(const std::filesystem::path& file);
void write_json(const std::filesystem::path& file, const Json& value);

/// What `write_json` writes: indented, with a final newline.
std::string json_text(const Json& value);

}  // namespace nybble
