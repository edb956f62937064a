#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "text/scanner.h"
#include "text/tools.h"

namespace nybble {

inline constexpr std::string_view kCallStart = "<tool_call>";
inline constexpr std::string_view kCallEnd = "</tool_call>";

/// What stands between the two tags of a call.
enum class CallFormat {
  kGlm,        ///< NAME<arg_key>K</arg_key><arg_value>V</arg_value>...
  kQwen,       ///< {"name": NAME, "arguments": {...}}
  kQwenCoder,  ///< <function=NAME><parameter=K>V</parameter>...</function>
};

struct ToolCall {
  std::string name;
  std::string arguments;  ///< a JSON object
  int64_t index = 0;      ///< among the calls of its reply

  bool operator==(const ToolCall&) const = default;
};

/// Takes tool calls out of text that arrives in pieces. A call comes out whole, at its closing
/// tag. One that is cut off, is malformed or names an undeclared tool stays in the text.
class CallReader {
 public:
  CallReader(CallFormat format, Tools tools) : format_(format), tools_(std::move(tools)) {}

  void append(std::string_view text) { scanner_.append(text); }
  void close() { scanner_.close(); }

  /// The next call in what has arrived, if there is one. The text before it, or else all that can
  /// be no part of a call, is appended to `rest`.
  std::optional<ToolCall> next(std::string& rest);

 private:
  enum class Place { kOutside, kCall, kValue };

  Scanner::Found read_on();

  CallFormat format_;
  Tools tools_;
  Scanner scanner_;
  Place place_ = Place::kOutside;
  std::string body_;
};

}  // namespace nybble
