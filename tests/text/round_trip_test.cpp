// Random replies, written as each family's template writes them, are read back as they were.

#include <nlohmann/json.hpp>

#include "seeds.h"
#include "text/reply_parser.h"

namespace nybble {
namespace {

using Value = nlohmann::ordered_json;

constexpr std::string_view kTypedTools = R"([{"name": "get"}, {"name": "get_all", "parameters": {
  "properties": {"text": {"type": "string"}, "count": {"type": "number"},
                 "flag": {"type": "boolean"}, "list": {"type": "array"}}}}])";

/// What could be taken for markup or for JSON, but closes nothing.
std::string awkward_text(Random& random) {
  std::string text;
  for (int count = random.between(0, 5); count > 0; --count) {
    text += pick(random, {"a",      "10",     "null",   " ",         "\n", "\"", "\\",
                          "\\n",    "{",      "}",      ",",         ":",  "<",  "</",
                          "</thin", "<tool_", "</arg_", "<arg_key>", "é",  "想", "🙂"});
  }
  return text;
}

Value draw_arguments(Random& random, bool in_reasoning) {
  const auto text = [&] {
    const char* tag = pick(random, {"", "<tool_call>", "</tool_call>", "<think>", "</think>"});
    return awkward_text(random) + (in_reasoning && tag == std::string("</think>") ? "" : tag) +
           awkward_text(random);
  };
  const Value all = {{"text", text()},
                     {"count", random.between(-40, 40) / 4.0},
                     {"flag", chance(random, 2)},
                     {"list", {text(), random.between(0, 9), {{"name", text()}}}}};
  Value some = Value::object();
  for (const auto& [key, value] : all.items()) {
    if (!chance(random, 3)) {
      some[key] = value;
    }
  }
  return some;
}

std::string write_call(CallFormat format, const std::string& name, const Value& arguments) {
  if (format == CallFormat::kQwen) {
    return str("<tool_call>\n", Value{{"name", name}, {"arguments", arguments}}.dump(),
               "\n</tool_call>");
  }
  const bool glm = format == CallFormat::kGlm;
  std::string body = glm ? name : str("\n<function=", name, ">\n");
  for (const auto& [key, value] : arguments.items()) {
    const std::string bare = value.is_string() ? value.get<std::string>() : value.dump();
    body += glm ? str("<arg_key>", key, "</arg_key><arg_value>", bare, "</arg_value>")
                : str("<parameter=", key, ">\n", bare, "\n</parameter>\n");
  }
  return str("<tool_call>", body, glm ? "" : "</function>\n", "</tool_call>");
}

/// In pieces of random lengths, which may split characters.
Reply read_in_pieces(Random& random, const ReplyOptions& options, std::string_view text) {
  ReplyParser parser(options);
  Reply whole;
  const int longest = pick(random, {1, 4, 30});
  for (bool last = false; !last;) {
    const std::string_view piece = text.substr(0, random.between(0, longest));
    text.remove_prefix(piece.size());
    last = text.empty();
    const Reply part = last ? parser.finish(piece) : parser.feed(piece);
    whole.reasoning += part.reasoning;
    whole.content += part.content;
    whole.calls.insert(whole.calls.end(), part.calls.begin(), part.calls.end());
  }
  return whole;
}

TEST(ReplyParser, ReadsBackWhatATemplateWrites) {
  const Tools tools(kTypedTools);
  for_seeds(500, [&](Random& random) {
    const CallFormat format =
        pick(random, {CallFormat::kGlm, CallFormat::kQwen, CallFormat::kQwenCoder});
    const bool thinks = !chance(random, 3);
    const bool opened = thinks && chance(random, 2);
    const bool closes = thinks && !chance(random, 4);
    const auto prose = [&] { return "x" + awkward_text(random) + "."; };
    const std::string reasoning = thinks ? prose() : "";
    const std::string content = closes == thinks && chance(random, 2) ? prose() : "";
    std::string text = str(thinks && !opened ? "<think>\n" : "", reasoning,
                           closes ? "\n</think>\n\n" : "", content);

    std::vector<std::pair<std::string, Value>> calls(random.between(0, 3));
    for (auto& [name, arguments] : calls) {
      name = pick(random, {"get", "get_all", "get_all"});
      arguments = name == "get" ? Value::object() : draw_arguments(random, thinks && !closes);
      text += pick(random, {"", "\n"}) + write_call(format, name, arguments);
    }
    SCOPED_TRACE(text);

    const Reply reply = read_in_pieces(random, {true, opened, format, tools}, text);
    EXPECT_EQ(reply.reasoning, reasoning);
    EXPECT_EQ(reply.content, content);
    ASSERT_EQ(reply.calls.size(), calls.size());
    for (const ToolCall& call : reply.calls) {
      EXPECT_EQ(call.name, calls.at(call.index).first);
      EXPECT_EQ(Value::parse(call.arguments), calls.at(call.index).second);
    }
  });
}

}  // namespace
}  // namespace nybble
