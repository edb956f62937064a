#include "format/json.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/files.h"

namespace nybble {

Json read_json(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  try {
    return Json::parse(mapped.text());
  } catch (const Json::exception& error) {
    fail(file.string(), " is not valid JSON: ", error.what());
  }
}

void write_json(const std::filesystem::path& file, const Json& value) {
  write_text(file, json_text(value));
}

std::string json_text(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace nybble
