#include "text/tool_calls.h"

#include <algorithm>

#include "text/raw_json.h"

namespace nybble {
namespace {

/// Steps over whitespace and `tag`, if that is what comes next.
bool skip(std::string_view& text, std::string_view tag) {
  const size_t first = std::min(text.find_first_not_of(" \t\r\n"), text.size());
  if (!text.substr(first).starts_with(tag)) {
    return false;
  }
  text.remove_prefix(first + tag.size());
  return true;
}

/// Steps over `end`, and returns the text before it.
std::optional<std::string_view> take_until(std::string_view& text, std::string_view end) {
  const size_t at = text.find(end);
  if (at == std::string_view::npos) {
    return std::nullopt;
  }
  const std::string_view before = text.substr(0, at);
  text.remove_prefix(at + end.size());
  return before;
}

void add_member(std::string& members, std::string_view key, const std::string& value) {
  members += members.empty() ? "" : ", ";
  members += raw_json::quote(key) + ": " + value;
}

std::optional<ToolCall> parse_glm(std::string_view body, const Tools& tools) {
  const size_t name_end = std::min(body.find("<arg_key>"), body.size());
  const std::string_view name = trimmed(body.substr(0, name_end));
  if (!tools.declares(name)) {
    return std::nullopt;
  }
  body.remove_prefix(name_end);
  std::string members;
  while (skip(body, "<arg_key>")) {
    const auto key = take_until(body, "</arg_key>");
    while (skip(body, "\\n")) {  // Some checkpoints spell out a line break here.
    }
    const auto value = skip(body, "<arg_value>") ? take_until(body, "</arg_value>") : std::nullopt;
    if (!key || !value) {
      return std::nullopt;
    }
    add_member(members, trimmed(*key), tools.typed(name, trimmed(*key), *value));
  }
  if (!trimmed(body).empty()) {
    return std::nullopt;
  }
  return ToolCall{std::string(name), "{" + members + "}"};
}

std::optional<ToolCall> parse_qwen_coder(std::string_view body, const Tools& tools) {
  const auto name = skip(body, "<function=") ? take_until(body, ">") : std::nullopt;
  if (!name || !tools.declares(*name)) {
    return std::nullopt;
  }
  std::string members;
  while (skip(body, "<parameter=")) {
    const auto key = take_until(body, ">");
    auto value = take_until(body, "</parameter>");
    if (!key || !value) {
      return std::nullopt;
    }
    // A value stands on lines of its own.
    value->remove_prefix(value->starts_with('\n') ? 1 : 0);
    value->remove_suffix(value->ends_with('\n') ? 1 : 0);
    add_member(members, *key, tools.typed(*name, *key, *value));
  }
  if (trimmed(body) != "</function>") {
    return std::nullopt;
  }
  return ToolCall{std::string(*name), "{" + members + "}"};
}

bool is_object(std::string_view text) {
  return trimmed(text).starts_with('{') && raw_json::is_valid(text);
}

std::optional<ToolCall> parse_qwen(std::string_view body, const Tools& tools) {
  if (!is_object(body)) {
    return std::nullopt;
  }
  auto members = raw_json::members(body);
  if (!members["name"].starts_with('"')) {
    return std::nullopt;
  }
  ToolCall call{raw_json::unquote(members["name"]),
                std::string(members[members.contains("arguments") ? "arguments" : "parameters"])};
  if (call.arguments.starts_with('"')) {
    call.arguments = raw_json::unquote(call.arguments);
  }
  if (call.arguments.empty() || call.arguments == "null") {
    call.arguments = "{}";
  }
  if (!tools.declares(call.name) || !is_object(call.arguments)) {
    return std::nullopt;
  }
  return call;
}

std::optional<ToolCall> parse_call(CallFormat format, std::string_view body, const Tools& tools) {
  if (format == CallFormat::kQwen) {
    return parse_qwen(body, tools);
  }
  return format == CallFormat::kGlm ? parse_glm(body, tools) : parse_qwen_coder(body, tools);
}

}  // namespace

/// Inside a value the tags of a call are only text, so that an argument can hold them.
Scanner::Found CallReader::read_on() {
  if (place_ == Place::kOutside) {
    return scanner_.read_through({kCallStart});
  }
  const bool in_value = place_ == Place::kValue;
  if (format_ == CallFormat::kGlm) {
    return in_value ? scanner_.read_through({"</arg_value>"})
                    : scanner_.read_through({kCallStart, kCallEnd, "<arg_value>"});
  }
  if (format_ == CallFormat::kQwenCoder) {
    return in_value ? scanner_.read_through({"</parameter>"})
                    : scanner_.read_through({kCallStart, kCallEnd, "<parameter="});
  }
  // No JSON string spans lines, so a stray quotation mark does not hide the calls after it.
  return in_value ? scanner_.read_through({"\\\\", "\\\"", "\"", "\n"})
                  : scanner_.read_through({kCallStart, kCallEnd, "\""});
}

std::optional<ToolCall> CallReader::next(std::string& rest) {
  const auto give_up = [&] {
    rest += kCallStart;
    rest += std::exchange(body_, {});
  };
  while (true) {
    const auto [text, marker] = read_on();
    const bool inside = place_ != Place::kOutside;
    (inside ? body_ : rest) += text;
    if (marker.empty()) {
      if (inside && scanner_.closed()) {
        give_up();
        place_ = Place::kOutside;
      }
      return std::nullopt;
    }
    if (marker == kCallStart) {
      if (inside) {
        give_up();
      }
      place_ = Place::kCall;
    } else if (marker == kCallEnd) {
      place_ = Place::kOutside;
      if (auto call = parse_call(format_, body_, tools_)) {
        body_.clear();
        return call;
      }
      give_up();
      rest += kCallEnd;
    } else {
      body_ += marker;
      const bool escape = marker.starts_with('\\');
      place_ = place_ == Place::kCall || escape ? Place::kValue : Place::kCall;
    }
  }
}

}  // namespace nybble
