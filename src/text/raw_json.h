#pragma once

#include <map>
#include <string>
#include <string_view>

/// JSON that stays text, so that numbers keep their digits and deep nesting costs no stack.
namespace nybble::raw_json {

/// Whether `text` is one JSON value, nested no deeper than those who get it can read.
bool is_valid(std::string_view text);

std::string quote(std::string_view text);

/// What a valid JSON string holds.
std::string unquote(std::string_view string);

/// The text of each member of a valid JSON object.
std::map<std::string, std::string_view> members(std::string_view object);

}  // namespace nybble::raw_json
