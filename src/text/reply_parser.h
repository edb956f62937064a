#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/scanner.h"
#include "text/tool_calls.h"
#include "text/tools.h"

namespace nybble {

/// A reply, or what one piece of text adds to it.
struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;

  bool operator==(const Reply&) const = default;
};

struct ReplyOptions {
  bool reasoning = false;            ///< whether a leading <think> block is set apart
  bool starts_in_reasoning = false;  ///< the prompt has opened that block
  std::optional<CallFormat> call_format;
  Tools tools;  ///< with none, calls stay text
};

/// Divides a reply into reasoning, content and tool calls as it is written. The pieces that it
/// returns add up to the same reply however the text was split, and take linear time.
///
/// Reasoning runs to the first </think>. If there is none, it runs to the first <tool_call>, or
/// to the end. A call made before </think> counts, and is not made again if the content repeats
/// it. Whitespace is dropped round the reasoning, and between calls and either end of the content.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyOptions options);

  Reply feed(std::string_view text);

  /// Takes the last piece, and returns with it whatever was held back.
  Reply finish(std::string_view text = {});

  bool in_reasoning() const;
  int64_t call_count() const { return call_count_; }

 private:
  enum class Place {
    kOpening,    ///< only whitespace so far
    kReasoning,  ///< before any <tool_call>
    kUndecided,  ///< after one: this is reasoning only if a </think> follows
    kContent,
  };

  Reply read();
  bool read_opening(Reply& reply);
  bool read_reasoning(Reply& reply);
  bool read_undecided(Reply& reply);
  void add_content(std::string_view text, Reply& reply);
  void add_call(ToolCall call, Reply& reply);
  void end_reasoning();

  ReplyOptions options_;
  Place place_;
  Scanner scanner_;
  std::string held_;
  Trimmer reasoning_;
  Trimmer content_;
  std::optional<CallReader> calls_;
  std::multiset<std::pair<std::string, std::string>> calls_in_reasoning_;
  int64_t call_count_ = 0;
};

}  // namespace nybble
