#pragma once

#include <span>
#include <string>

namespace nybble {

/// A shared library that is loaded on demand, and then stays: it may have started threads.
class Library {
 public:
  /// The first of `names`, paths or file names, that loads. If none does, the message ends with
  /// `advice`.
  Library(std::span<const std::string> names, const std::string& advice);

  /// The same code with global variables of its own.
  Library fresh_copy() const;

  /// Null if it has no such symbol.
  void* find(const char* symbol) const;

  template <typename Function>
  Function* function(const char* symbol) const {
    return reinterpret_cast<Function*>(need(symbol));
  }
  void* need(const char* symbol) const;

 private:
  void* handle_ = nullptr;
  std::string path_;
};

}  // namespace nybble
