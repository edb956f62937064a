#include "format/json.h"

#include <nlohmann/json.hpp>

#include "core/encoding.h"
#include "core/error.h"
#include "core/json_limits.h"
#include "format/files.h"
#include "format/json_parser.h"

namespace nybble {

Json read_json(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  require(mapped.size() <= kMostJsonBytes, file.string(), " has ", mapped.size(),
          " bytes, and the limit is ", kMostJsonBytes);
  const std::string text = as_utf8(mapped.text(), file.string());
  check_json(text, file.string());
  return parse_json(text, file.string() + " is not valid JSON");
}

void write_json(const std::filesystem::path& file, const Json& value) {
  write_text(file, json_text(value));
}

std::string json_text(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace nybble
