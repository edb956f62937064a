// The limits that docs/reference/limits.md states for replies.
#include <gtest/gtest.h>

#include "core/error.h"
#include "core/json_limits.h"
#include "text/reply_parser.h"

namespace nybble {
namespace {

Reply parse(CallFormat format, const std::string& text) {
  return ReplyParser({.call_format = format, .tools = Tools(R"([{"name": "f"}])")}).finish(text);
}

std::string nested(size_t depth) {
  return std::string(depth, '[') + std::string(depth, ']');
}

TEST(ReplyLimits, AValueNestedTooDeeplyStaysText) {
  const auto glm = [](const std::string& value) {
    const std::string call =
        str("<tool_call>f<arg_key>a</arg_key><arg_value>", value, "</arg_value></tool_call>");
    return parse(CallFormat::kGlm, call).calls.at(0).arguments;
  };
  EXPECT_EQ(glm(nested(kDeepestJson)), str(R"({"a": )", nested(kDeepestJson), "}"));
  const std::string deep = nested(kDeepestJson + 1);
  EXPECT_EQ(glm(deep), str(R"({"a": ")", deep, "\"}"));
  const std::string call =
      str(R"(<tool_call>{"name": "f", "arguments": {"a": )", deep, "}}</tool_call>");
  EXPECT_EQ(parse(CallFormat::kQwen, call), (Reply{.content = call}));
  EXPECT_THROW(Tools(str(R"([{"name": "f", "parameters": )", deep, "}]")), Error);
}

}  // namespace
}  // namespace nybble
