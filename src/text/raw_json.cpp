#include "text/raw_json.h"

#include <nlohmann/json.hpp>

#include "core/json_limits.h"
#include "text/scanner.h"

namespace nybble::raw_json {
namespace {

/// Where the first of `ends` stands outside every string and bracket.
size_t find_outermost(std::string_view text, std::string_view ends) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (in_string) {
      in_string = c != '"';
      at += c == '\\' ? 1 : 0;
    } else if (depth == 0 && ends.find(c) != std::string_view::npos) {
      return at;
    } else if (c == '{' || c == '[') {
      ++depth;
    } else if (c == '}' || c == ']') {
      --depth;
    } else {
      in_string = c == '"';
    }
  }
  return std::string_view::npos;
}

}  // namespace

bool is_valid(std::string_view text) {
  // The library skips a byte-order mark, and stops reading at a zero byte.
  return !text.starts_with('\xEF') && text.find('\0') == std::string_view::npos &&
         measure_json(text).depth <= kDeepestJson && nlohmann::json::accept(text);
}

std::string quote(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string unquote(std::string_view string) {
  return nlohmann::json::parse(string).get<std::string>();
}

std::map<std::string, std::string_view> members(std::string_view object) {
  std::map<std::string, std::string_view> result;
  std::string_view rest = trimmed(object).substr(1);
  while (true) {
    const size_t colon = find_outermost(rest, ":");
    if (colon == std::string_view::npos) {
      return result;
    }
    const size_t end = find_outermost(rest, ",}");
    result[unquote(rest.substr(0, colon))] = trimmed(rest.substr(colon + 1, end - colon - 1));
    rest.remove_prefix(end + 1);
  }
}

}  // namespace nybble::raw_json
