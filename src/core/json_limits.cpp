#include "core/json_limits.h"

#include <algorithm>

#include "core/error.h"

namespace nybble {
namespace {

void check_depth(const JsonExtent& extent, std::string_view name) {
  require(extent.depth <= kDeepestJson, name, " is nested ", extent.depth,
          " levels deep, and the limit is ", kDeepestJson);
}

}  // namespace

JsonExtent measure_json(std::string_view text) {
  JsonExtent extent;
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (in_string) {
      in_string = letter != '"';
      at += letter == '\\' ? 1 : 0;
    } else if (letter == '{' || letter == '[') {
      extent.depth = std::max(extent.depth, ++depth);
      ++extent.values;
    } else if (letter == '}' || letter == ']') {
      --depth;
    } else {
      in_string = letter == '"';
      extent.values += letter == ',' ? 1 : 0;
    }
  }
  return extent;
}

void check_json(std::string_view text, std::string_view name) {
  require(std::ssize(text) <= kMostJsonBytes, name, " has ", text.size(),
          " bytes, and the limit is ", kMostJsonBytes);
  const JsonExtent extent = measure_json(text);
  check_depth(extent, name);
  require(extent.values <= kMostJsonValues, name, " holds ", extent.values,
          " values, and the limit is ", kMostJsonValues);
}

void check_json_depth(std::string_view text, std::string_view name) {
  check_depth(measure_json(text), name);
}

}  // namespace nybble
