#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace nybble {

/// A regular expression for modules' names, out of a file that anyone may have written. One that
/// is not valid, or would take much time or stack to read or to match, is an error that quotes it.
class NamePattern {
 public:
  explicit NamePattern(const std::string& pattern);

  bool matches(std::string_view name) const;
  bool matches_start(std::string_view name) const;

 private:
  struct Compiled;

  bool run(std::string_view name, bool whole) const;

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace nybble
