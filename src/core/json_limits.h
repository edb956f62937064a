#pragma once

// What any JSON from outside must keep to. The checks allocate nothing, and come before parsing.

#include <cstdint>
#include <string_view>

namespace nybble {

/// Copying and printing a parsed value recurse, in C++ and in Python.
constexpr int64_t kDeepestJson = 128;
constexpr int64_t kMostJsonBytes = int64_t{1} << 29;
constexpr int64_t kMostJsonValues = int64_t{1} << 23;

struct JsonExtent {
  int64_t depth = 0;
  int64_t values = 1;  ///< an empty list or object counts twice
};

/// Goes by the brackets and commas outside strings, so the text need not be valid.
JsonExtent measure_json(std::string_view text);

/// Refuses a file's text that is past any of the limits. `name` stands for it in the message.
void check_json(std::string_view text, std::string_view name);

/// The same for nesting alone, where something else bounds the size.
void check_json_depth(std::string_view text, std::string_view name);

}  // namespace nybble
