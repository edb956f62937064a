#include "text/tools.h"

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <vector>

#include "core/error.h"
#include "core/json_limits.h"
#include "text/raw_json.h"
#include "text/scanner.h"

namespace nybble {
namespace {

using Schema = nlohmann::json;
using Types = std::set<std::string, std::less<>>;

/// A member of `object`, or null if it has none or is no object.
const Schema& member(const Schema& object, std::string_view key) {
  static const Schema none;
  const auto found = object.find(key);
  return found == object.end() ? none : *found;
}

const Schema* referred(const Schema& root, const Schema& reference) {
  if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with('#')) {
    return nullptr;
  }
  try {
    return &root.at(Schema::json_pointer(reference.get<std::string>().substr(1)));
  } catch (const Schema::exception&) {
    return nullptr;  // A reference to nothing says nothing of the type.
  }
}

/// The given schemas, and all that they refer to or combine. Each comes once, so cycles end.
std::vector<const Schema*> with_branches(const Schema& root, std::vector<const Schema*> schemas) {
  std::set<const Schema*> seen(schemas.begin(), schemas.end());
  const auto add = [&](const Schema* schema) {
    if (schema != nullptr && seen.insert(schema).second) {
      schemas.push_back(schema);
    }
  };
  size_t next = 0;
  while (next < schemas.size()) {
    const Schema& schema = *schemas[next++];
    add(referred(root, member(schema, "$ref")));
    for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
      for (const Schema& branch : member(schema, keyword)) {
        add(&branch);
      }
    }
  }
  return schemas;
}

/// Every type that a function's schema names for one argument. Integers count as numbers.
Types allowed_types(const Schema& root, const std::string& key) {
  std::vector<const Schema*> fields;
  for (const Schema* object : with_branches(root, {&root})) {
    fields.push_back(&member(member(*object, "properties"), key));
  }
  Types types;
  for (const Schema* field : with_branches(root, std::move(fields))) {
    for (const Schema& type : member(*field, "type")) {  // one value iterates as a list of one
      if (type.is_string()) {
        const auto& name = type.get_ref<const std::string&>();
        types.insert(name == "integer" ? "number" : name);
      }
    }
    for (const Schema& value : member(*field, "enum")) {
      types.insert(value.type_name());
    }
    if (field->contains("const")) {
      types.insert(member(*field, "const").type_name());
    }
  }
  return types;
}

std::string_view type_of(std::string_view json) {
  switch (json.front()) {
    case '"':
      return "string";
    case '{':
      return "object";
    case '[':
      return "array";
    case 't':
    case 'f':
      return "boolean";
    case 'n':
      return "null";
    default:
      return "number";
  }
}

/// The JSON value that `text` spells, if any.
std::optional<std::string> as_json(std::string_view text) {
  text = trimmed(text);
  return raw_json::is_valid(text) ? std::optional<std::string>(text) : std::nullopt;
}

/// Models that learned from Python write its constants.
std::string_view with_json_constants(std::string_view text) {
  const std::string_view word = trimmed(text);
  for (const auto& [python, json] :
       {std::pair{"True", "true"}, {"False", "false"}, {"None", "null"}}) {
    if (word == python) {
      return json;
    }
  }
  return text;
}

}  // namespace

struct Tools::Schemas {
  Schema list;
  std::map<std::string, const Schema*, std::less<>> parameters;
};

Tools::Tools(std::string_view json) {
  check_json_depth(json, "the list of tools");
  auto schemas = std::make_shared<Schemas>();
  schemas->list = Schema::parse(json, nullptr, false);
  require(schemas->list.is_array(), "tools must be a JSON list");
  for (const Schema& tool : schemas->list) {
    const Schema& function = tool.contains("function") ? member(tool, "function") : tool;
    const Schema& name = member(function, "name");
    require(name.is_string(), "each tool needs a function with a \"name\"");
    schemas->parameters[name.get<std::string>()] = &member(function, "parameters");
  }
  schemas_ = std::move(schemas);
}

bool Tools::empty() const {
  return schemas_->parameters.empty();
}

bool Tools::declares(std::string_view name) const {
  return schemas_->parameters.contains(name);
}

std::string Tools::typed(std::string_view name, std::string_view key, std::string_view text) const {
  const auto tool = schemas_->parameters.find(name);
  require(tool != schemas_->parameters.end(), "no tool is named ", name);
  const Types types = allowed_types(*tool->second, std::string(key));
  if (types.contains("string")) {
    const auto value = as_json(text);
    const bool other = value && type_of(*value) != "string" && types.contains(type_of(*value));
    return other ? *value : raw_json::quote(text);
  }
  const auto value = as_json(with_json_constants(text));
  if (!value) {
    return raw_json::quote(text);
  }
  if (type_of(*value) == "string") {
    const auto inner = as_json(raw_json::unquote(*value));
    if (inner && types.contains(type_of(*inner))) {
      return *inner;
    }
  }
  return *value;
}

}  // namespace nybble
