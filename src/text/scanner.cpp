#include "text/scanner.h"

#include <algorithm>

namespace nybble {
namespace {

constexpr std::string_view kWhitespace = " \t\r\n";

}  // namespace

void Scanner::append(std::string_view text) {
  text_.erase(0, position_);
  position_ = 0;
  text_ += text;
}

Scanner::Found Scanner::read_through(std::initializer_list<std::string_view> markers) {
  const std::string_view unread = std::string_view(text_).substr(position_);
  for (size_t at = 0; at < unread.size(); ++at) {
    const std::string_view rest = unread.substr(at);
    for (const std::string_view marker : markers) {
      if (marker.front() != rest.front()) {
        continue;
      }
      if (rest.starts_with(marker)) {
        position_ += at + marker.size();
        return {unread.substr(0, at), marker};
      }
      if (!closed_ && marker.starts_with(rest)) {
        position_ += at;
        return {unread.substr(0, at), {}};
      }
    }
  }
  position_ = text_.size();
  return {unread, {}};
}

std::string_view Scanner::read_whitespace() {
  const size_t start = position_;
  position_ = std::min(text_.find_first_not_of(kWhitespace, start), text_.size());
  return std::string_view(text_).substr(start, position_ - start);
}

std::optional<bool> Scanner::skip(std::string_view marker) {
  const std::string_view unread = std::string_view(text_).substr(position_);
  if (unread.starts_with(marker)) {
    position_ += marker.size();
    return true;
  }
  return !closed_ && marker.starts_with(unread) ? std::nullopt : std::optional(false);
}

void Trimmer::add(std::string_view text, std::string& out) {
  const size_t last = text.find_last_not_of(kWhitespace);
  if (last == std::string_view::npos) {
    held_ += text;
    return;
  }
  const size_t first = text.find_first_not_of(kWhitespace);
  held_ += text.substr(0, first);
  flush(out);
  out += text.substr(first, last + 1 - first);
  held_ = text.substr(last + 1);
  started_ = true;
}

void Trimmer::flush(std::string& out) {
  if (started_ || !trims_start_) {
    out += held_;
  }
  held_.clear();
}

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(kWhitespace);
  if (first == std::string_view::npos) {
    return {};
  }
  return text.substr(first, text.find_last_not_of(kWhitespace) + 1 - first);
}

}  // namespace nybble
