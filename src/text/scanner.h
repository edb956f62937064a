#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace nybble {

/// Finds markers in text that arrives in pieces. It looks at each byte a bounded number of times.
class Scanner {
 public:
  struct Found {
    std::string_view text;    ///< valid until the next `append`
    std::string_view marker;  ///< what follows `text`; empty if the scanner needs more
  };

  void append(std::string_view text);

  /// No more will come, so the beginning of a marker at the end is only text.
  void close() { closed_ = true; }
  bool closed() const { return closed_; }

  /// Reads through the first of `markers`, or else as far as none can begin. No marker may begin
  /// with another.
  Found read_through(std::initializer_list<std::string_view> markers);

  std::string_view read_whitespace();

  /// Reads `marker` if it comes next, and says whether it did. Nothing if it is too early to tell.
  std::optional<bool> skip(std::string_view marker);

 private:
  std::string text_;
  size_t position_ = 0;
  bool closed_ = false;
};

/// Passes text on, but holds whitespace back until something follows it.
class Trimmer {
 public:
  /// If nothing has been passed on yet, drops the whitespace before whatever comes first.
  void trim_start() { trims_start_ = true; }

  void add(std::string_view text, std::string& out);

  /// Passes on the whitespace that is held back.
  void flush(std::string& out);

 private:
  std::string held_;
  bool started_ = false;
  bool trims_start_ = false;
};

/// Without ASCII whitespace at either end.
std::string_view trimmed(std::string_view text);

}  // namespace nybble
