#include "text/reply_parser.h"

#include "core/error.h"

namespace nybble {
namespace {

constexpr std::string_view kThinkStart = "<think>";
constexpr std::string_view kThinkEnd = "</think>";

}  // namespace

ReplyParser::ReplyParser(ReplyOptions options)
    : options_(std::move(options)), place_(options_.reasoning ? Place::kOpening : Place::kContent) {
  reasoning_.trim_start();
  if (options_.call_format && !options_.tools.empty()) {
    calls_.emplace(*options_.call_format, options_.tools);
  }
}

Reply ReplyParser::feed(std::string_view text) {
  require(!scanner_.closed(), "the reply has already been finished");
  scanner_.append(text);
  return read();
}

Reply ReplyParser::finish(std::string_view text) {
  require(!scanner_.closed(), "the reply has already been finished");
  scanner_.append(text);
  scanner_.close();
  Reply reply = read();
  if (calls_) {
    calls_->close();
    add_content({}, reply);
  }
  if (call_count_ == 0) {
    content_.flush(reply.content);
  }
  return reply;
}

bool ReplyParser::in_reasoning() const {
  return place_ == Place::kOpening ? options_.starts_in_reasoning : place_ != Place::kContent;
}

/// Each step returns whether it got past its part of the reply.
Reply ReplyParser::read() {
  Reply reply;
  if (place_ == Place::kOpening && !read_opening(reply)) {
    return reply;
  }
  if (place_ == Place::kReasoning && !read_reasoning(reply)) {
    return reply;
  }
  if (place_ == Place::kUndecided && !read_undecided(reply)) {
    return reply;
  }
  add_content(scanner_.read_through({}).text, reply);
  return reply;
}

bool ReplyParser::read_opening(Reply& reply) {
  held_ += scanner_.read_whitespace();
  const std::optional<bool> opens = scanner_.skip(kThinkStart);
  if (!opens) {
    return false;
  }
  const std::string before = std::exchange(held_, {});
  place_ = *opens || options_.starts_in_reasoning ? Place::kReasoning : Place::kContent;
  if (place_ == Place::kContent) {
    add_content(before, reply);
  }
  return true;
}

bool ReplyParser::read_reasoning(Reply& reply) {
  const auto [text, marker] = scanner_.read_through({kThinkEnd, kCallStart});
  reasoning_.add(text, reply.reasoning);
  if (marker == kThinkEnd) {
    end_reasoning();
  } else if (marker == kCallStart) {
    held_ = marker;
    place_ = Place::kUndecided;
  }
  return !marker.empty();
}

bool ReplyParser::read_undecided(Reply& reply) {
  const auto [text, marker] = scanner_.read_through({kThinkEnd});
  held_ += text;
  if (marker.empty() && !scanner_.closed()) {
    return false;
  }
  end_reasoning();
  std::string rest = std::exchange(held_, {});
  if (marker.empty()) {
    add_content(rest, reply);
    return true;
  }
  if (calls_) {
    CallReader reader(*options_.call_format, options_.tools);
    reader.append(std::exchange(rest, {}));
    reader.close();
    while (auto call = reader.next(rest)) {
      calls_in_reasoning_.emplace(call->name, call->arguments);
      add_call(std::move(*call), reply);
    }
  }
  reasoning_.add(rest, reply.reasoning);
  return true;
}

void ReplyParser::end_reasoning() {
  place_ = Place::kContent;
  content_.trim_start();
}

void ReplyParser::add_content(std::string_view text, Reply& reply) {
  if (!calls_) {
    content_.add(text, reply.content);
    content_.flush(reply.content);
    return;
  }
  calls_->append(text);
  while (true) {
    std::string before;
    std::optional<ToolCall> call = calls_->next(before);
    content_.add(before, reply.content);
    if (!call) {
      return;
    }
    content_.trim_start();
    const auto made = calls_in_reasoning_.find({call->name, call->arguments});
    if (made == calls_in_reasoning_.end()) {
      add_call(std::move(*call), reply);
    } else {
      calls_in_reasoning_.erase(made);
    }
  }
}

void ReplyParser::add_call(ToolCall call, Reply& reply) {
  call.index = call_count_++;
  reply.calls.push_back(std::move(call));
}

}  // namespace nybble
