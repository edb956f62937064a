#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/error.h"
#include "format/json.h"

namespace nybble {

/// Typed access to a JSON object in a file. Errors name the file and the key. A null counts as
/// absent, and an absent list or object is empty.
class Settings {
 public:
  explicit Settings(const std::filesystem::path& file);

  std::vector<std::string> keys() const;
  bool has(const std::string& key) const;
  bool is_null(const std::string& key) const;  ///< present, and null
  bool is_text(const std::string& key) const;
  bool is_set(const std::string& key) const;  ///< present, and not false, zero or empty

  bool flag(const std::string& key, bool fallback) const;
  int64_t integer(const std::string& key, int64_t fallback, int64_t least = 1,
                  int64_t most = std::numeric_limits<int32_t>::max()) const;
  double number(const std::string& key, double fallback) const;
  double positive(const std::string& key, double fallback) const;
  std::string text(const std::string& key, const std::string& fallback) const;
  std::vector<std::string> texts(const std::string& key) const;
  std::vector<int64_t> integers(const std::string& key) const;
  Settings object(const std::string& key) const;

  /// Fails with "FILE: KEY is VALUE: " and the reason, unless `condition` holds.
  template <typename... Parts>
  void check(bool condition, const std::string& key, const Parts&... reason) const {
    if (!condition) {
      fail(describe(key), ": ", reason...);
    }
  }

 private:
  Settings(std::shared_ptr<const Json> object, std::string place);

  const Json* find(const std::string& key) const;
  std::string describe(const std::string& key) const;

  std::shared_ptr<const Json> object_;
  std::unordered_map<std::string_view, const Json*> members_;  ///< `Json` would search them all
  std::string place_;  ///< what stands before a key in messages
};

}  // namespace nybble
