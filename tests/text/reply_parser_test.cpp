#include "text/reply_parser.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "core/error.h"
#include "text/raw_json.h"

namespace nybble {

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "reasoning [" << reply.reasoning << "] content [" << reply.content << "]";
  for (const ToolCall& call : reply.calls) {
    *out << " call " << call.index << " " << call.name << call.arguments;
  }
}

namespace {

constexpr std::string_view kTools = R"([
  {"type": "function", "function": {"name": "get"}},
  {"name": "get_weather", "parameters": {
    "$defs": {"code": {"enum": ["1", "2"]}, "cycle": {"$ref": "#/$defs/cycle"}},
    "properties": {
      "city": {"type": "string"}, "days": {"type": "integer"}, "exact": {"type": "boolean"},
      "hours": {"type": "array"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
      "either": {"type": ["string", "number"]}, "code": {"$ref": "#/$defs/code"},
      "cycle": {"$ref": "#/$defs/cycle"}, "lost": {"$ref": "#/nowhere"}, "odd": 7}}}])";

ReplyOptions options(CallFormat format, bool thinking = false) {
  static const Tools tools(kTools);
  return {true, thinking, format, tools};
}

ReplyOptions glm(bool thinking = false) {
  return options(CallFormat::kGlm, thinking);
}

Reply streamed(const ReplyOptions& options, const std::vector<std::string_view>& pieces) {
  ReplyParser parser(options);
  Reply whole;
  const auto add = [&](const Reply& part) {
    whole.reasoning += part.reasoning;
    whole.content += part.content;
    whole.calls.insert(whole.calls.end(), part.calls.begin(), part.calls.end());
  };
  for (const std::string_view piece : pieces) {
    add(parser.feed(piece));
  }
  add(parser.finish());
  return whole;
}

std::vector<std::string_view> bytes_of(std::string_view text) {
  std::vector<std::string_view> bytes(text.size());
  for (size_t at = 0; at < text.size(); ++at) {
    bytes[at] = text.substr(at, 1);
  }
  return bytes;
}

/// The whole text's reply, checked against that of every split in two, and of single bytes.
Reply parse(const ReplyOptions& options, std::string_view text) {
  Reply whole = ReplyParser(options).finish(text);
  EXPECT_EQ(streamed(options, bytes_of(text)), whole) << text;
  for (size_t at = 0; at <= text.size(); ++at) {
    EXPECT_EQ(streamed(options, {text.substr(0, at), text.substr(at)}), whole) << at << text;
  }
  return whole;
}

std::string weather(std::string_view key, std::string_view value) {
  return str("<tool_call>get_weather<arg_key>", key, "</arg_key><arg_value>", value,
             "</arg_value></tool_call>");
}

const std::string kParis = weather("city", "Paris");
const ToolCall kParisCall{"get_weather", R"({"city": "Paris"})"};

TEST(Reasoning, RunsToTheFirstClosingTag) {
  EXPECT_EQ(parse(glm(true), "a < b</think>It is </think>."), (Reply{"a < b", "It is </think>."}));
  EXPECT_EQ(parse(glm(true), "<think>again</think>x"), (Reply{"again", "x"}));
  EXPECT_EQ(parse(glm(true), "cut off </thi"), (Reply{"cut off </thi", ""}));
  EXPECT_EQ(parse(glm(), "<think>\n想\n</think>\n\n答 \n"), (Reply{"想", "答 \n"}));
}

TEST(Reasoning, OpensOnlyAtTheStart) {
  for (const char* text : {" Write <think> so.</think> ", "<thin", "\n", ""}) {
    EXPECT_EQ(parse(glm(), text), (Reply{"", text}));
  }
  EXPECT_EQ(parse({}, "<think>a</think>b"), (Reply{"", "<think>a</think>b"}));
}

TEST(Reasoning, ComesOutAsItArrives) {
  ReplyParser parser(glm(true));
  EXPECT_TRUE(parser.in_reasoning());
  EXPECT_EQ(parser.feed("First <"), (Reply{"First", ""}));
  EXPECT_EQ(parser.feed("/think>Then"), (Reply{"", "Then"}));
  EXPECT_FALSE(parser.in_reasoning());
  EXPECT_EQ(parser.feed(kParis), (Reply{"", "", {kParisCall}}));
  EXPECT_EQ(parser.finish(), Reply{});
  EXPECT_THROW(parser.feed("more"), Error);
}

TEST(ToolCalls, NeedNoArguments) {
  EXPECT_EQ(parse(glm(), "<tool_call>get</tool_call>"), (Reply{"", "", {{"get", "{}"}}}));
  EXPECT_EQ(parse(options(CallFormat::kQwen), R"(<tool_call>{"name": "get"}</tool_call>)"),
            (Reply{"", "", {{"get", "{}"}}}));
}

TEST(ToolCalls, CountInsideThinking) {
  EXPECT_EQ(parse(glm(true), "Look. " + kParis), (Reply{"Look.", "", {kParisCall}}));
  EXPECT_EQ(parse(glm(true), "Look. " + kParis + "Yes.</think>Wait."),
            (Reply{"Look. Yes.", "Wait.", {kParisCall}}));
  EXPECT_EQ(parse(glm(true), kParis + "</think>" + kParis), (Reply{"", "", {kParisCall}}));
  EXPECT_EQ(parse(glm(true), "Use <tool_call> now.</think>" + kParis),
            (Reply{"Use <tool_call> now.", "", {kParisCall}}));
  EXPECT_EQ(parse({true, true}, "Look." + kParis), (Reply{"Look.", kParis}));
}

TEST(ToolCalls, AreNumberedAndKeepTheTextAroundThem) {
  const std::string spaced =
      "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>北京</arg_value>\n"
      "<arg_key>days</arg_key>\\n<arg_value>2</arg_value>\n</tool_call>";
  EXPECT_EQ(
      parse(glm(), "One " + kParis + "two\n" + spaced + "\n"),
      (Reply{"", "One two", {kParisCall, {"get_weather", R"({"city": "北京", "days": 2})", 1}}}));
}

TEST(ToolCalls, FollowTheSchema) {
  const std::vector<std::array<std::string_view, 3>> cases = {
      {"days", "10", "10"},
      {"city", "10", R"("10")"},
      {"days", R"("10")", "10"},
      {"days", "ten", R"("ten")"},
      {"days", " 123456789012345678901234567890\n", "123456789012345678901234567890"},
      {"city", " \"a\\b\"\n", R"(" \"a\\b\"\n")"},
      {"city", "", R"("")"},
      {"city", "</tool_call><tool_call>", R"("</tool_call><tool_call>")"},
      {"exact", "True", "true"},
      {"hours", "[1, 2.50]", "[1, 2.50]"},
      {"note", "null", "null"},
      {"note", "5", R"("5")"},
      {"either", "5", "5"},
      {"either", "true", R"("true")"},
      {"code", "1", R"("1")"},
      {"cycle", "1", "1"},
      {"lost", "1", "1"},
      {"odd", "1", "1"},
      {"unlisted", R"({"a": 1})", R"({"a": 1})"},
      {"unlisted", "007", R"("007")"},
      {"unlisted", std::string_view("1\0x", 3), R"("1\u0000x")"},
  };
  for (const auto& [key, text, json] : cases) {
    EXPECT_EQ(parse(glm(), weather(key, text)),
              (Reply{"", "", {{"get_weather", str("{\"", key, "\": ", json, "}")}}}));
  }
}

TEST(ToolCalls, StayTextWhenTheyCannotBeMade) {
  for (const std::string text :
       {"<tool_call>get_w</tool_call>", "<tool_call></tool_call>", "a <tool_call>get_weather<arg_k",
        "<tool_call>get<arg_key>a</arg_key></tool_call>",
        "<tool_call>get<arg_key>a</arg_key><arg_value>1</arg_value>x</tool_call>"}) {
    EXPECT_EQ(parse(glm(), text), (Reply{"", text}));
    EXPECT_EQ(parse(glm(), text + kParis), (Reply{"", text, {kParisCall}}));
  }
}

TEST(ToolCalls, InQwensFormat) {
  const auto call = [](std::string_view json) {
    return str("<tool_call>\n", json, "\n</tool_call>");
  };
  const ReplyOptions qwen = options(CallFormat::kQwen);
  const std::string arguments = R"({"city": "a\\\"</tool_call>:,}\\", "hours": [{"name": 1}]})";
  EXPECT_EQ(parse(qwen, "<think>\nHm\n</think>\n\n" +
                            call(R"({"arguments": )" + arguments + R"(, "name": "get_weather"})")),
            (Reply{"Hm", "", {{"get_weather", arguments}}}));
  const std::string quoted =
      call(R"({"name": "get_weather", "arguments": "{\"city\": \"Paris\"}"})");
  for (const char* json : {R"({"name": "get)", R"({"name": 1})", R"({"name": "put"})", "[]", "{}",
                           R"({"name": "get", "arguments": [1]})"}) {
    EXPECT_EQ(parse(qwen, call(json) + "\n" + quoted), (Reply{"", call(json), {kParisCall}}));
  }
}

TEST(ToolCalls, InQwenCodersFormat) {
  EXPECT_EQ(parse(options(CallFormat::kQwenCoder),
                  "<tool_call>\n<function=get_weather>\n<parameter=city>\n 10\n\n</parameter>\n"
                  "<parameter=days>\n10\n</parameter>\n</function>\n</tool_call>"),
            (Reply{"", "", {{"get_weather", R"({"city": " 10\n", "days": 10})"}}}));
}

TEST(Tools, MustHaveNames) {
  for (const char* json : {"{}", "[1]", R"([{"function": {}}])", "["}) {
    EXPECT_THROW(Tools{json}, Error) << json;
  }
}

TEST(ReplyParser, GivesOneReplyHoweverRandomTextIsSplit) {
  const std::vector<std::string> parts = {"<think>",
                                          "</think>",
                                          "<tool_call>",
                                          "</tool_call>",
                                          "<arg_key>",
                                          "</arg_key>",
                                          "<arg_value>",
                                          "</arg_value>",
                                          "<parameter=",
                                          "</parameter>",
                                          "<",
                                          "</",
                                          "<tool",
                                          "get",
                                          "city",
                                          "10",
                                          " ",
                                          "\n",
                                          "\"",
                                          "\\",
                                          "é",
                                          "{",
                                          "}",
                                          kParis,
                                          R"(<tool_call>{"name": "get"}</tool_call>)",
                                          "<tool_call><function=get></function></tool_call>"};
  std::mt19937 random(1);
  size_t calls = 0;
  for (int trial = 0; trial < 3000 && !HasFailure(); ++trial) {
    std::string text;
    for (size_t count = random() % 12; count > 0; --count) {
      text += parts[random() % parts.size()];
    }
    ReplyOptions chosen = options(static_cast<CallFormat>(trial % 3), random() % 2 == 0);
    chosen.reasoning = random() % 4 != 0;
    const Reply reply = parse(chosen, text);
    for (const ToolCall& call : reply.calls) {
      EXPECT_TRUE(raw_json::is_valid(call.arguments)) << text;
    }
    if (!chosen.reasoning && reply.calls.empty()) {
      EXPECT_EQ(reply.content, text);
    }
    calls += reply.calls.size();
  }
  EXPECT_GT(calls, 300);
}

// Each text has a million bytes, so work that grew with the square would take minutes.
TEST(ReplyParser, TakesLongRepliesWholeOrByteByByte) {
  const auto repeated = [](std::string_view unit) {
    std::string text;
    while (text.size() < 1'000'000) {
      text += unit;
    }
    return text;
  };
  for (const std::string& text : {repeated(" "), repeated("<"), repeated("<tool_call>"),
                                  repeated(kParis), weather("hours", repeated("["))}) {
    for (const bool thinking : {false, true}) {
      EXPECT_TRUE(streamed(glm(thinking), bytes_of(text)) ==
                  ReplyParser(glm(thinking)).finish(text));
    }
  }
}

}  // namespace
}  // namespace nybble
