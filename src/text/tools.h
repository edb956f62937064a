#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace nybble {

/// The functions that a request declares, and the types of their arguments.
class Tools {
 public:
  /// `json` is a list in OpenAI's form, with or without the "function" wrapper round each tool.
  explicit Tools(std::string_view json);
  Tools() : Tools("[]") {}

  bool empty() const;
  bool declares(std::string_view name) const;

  /// As JSON, an argument that the model wrote as bare text. It is a string where the schema
  /// allows one and allows nothing else that the text could mean, or where it is not JSON.
  std::string typed(std::string_view name, std::string_view key, std::string_view text) const;

 private:
  struct Schemas;
  std::shared_ptr<const Schemas> schemas_;
};

}  // namespace nybble
