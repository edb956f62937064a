#include "format/settings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

namespace nybble {

Settings::Settings(const std::filesystem::path& file)
    : Settings(std::make_shared<const Json>(read_json(file)), file.string() + ": ") {
  require(object_->is_object(), file.string(), " must hold a JSON object");
}

Settings::Settings(std::shared_ptr<const Json> object, std::string place)
    : object_(std::move(object)), place_(std::move(place)) {
  if (object_->is_object()) {
    for (const auto& [key, value] : object_->get_ref<const Json::object_t&>()) {
      members_.emplace(key, &value);
    }
  }
}

const Json* Settings::find(const std::string& key) const {
  const auto found = members_.find(key);
  return found == members_.end() || found->second->is_null() ? nullptr : found->second;
}

std::string Settings::describe(const std::string& key) const {
  constexpr size_t kLongest = 60;
  std::string value = object_->contains(key) ? object_->at(key).dump(-1, ' ', true) : "absent";
  if (value.size() > kLongest) {
    value = value.substr(0, kLongest) + "...";
  }
  return str(place_, key, " is ", value);
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) {
    keys.push_back(item.key());
  }
  return keys;
}

bool Settings::has(const std::string& key) const {
  return find(key) != nullptr;
}

bool Settings::is_null(const std::string& key) const {
  return members_.contains(key) && !has(key);
}

bool Settings::is_text(const std::string& key) const {
  const Json* value = find(key);
  return value != nullptr && value->is_string();
}

bool Settings::is_set(const std::string& key) const {
  if (is_text(key)) {
    return !text(key, "").empty();
  }
  const Json* value = find(key);
  return value != nullptr && !value->empty() && *value != false && *value != 0;
}

bool Settings::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  check(value == nullptr || value->is_boolean(), key, "expected true or false");
  return value == nullptr ? fallback : value->get<bool>();
}

int64_t Settings::integer(const std::string& key, int64_t fallback, int64_t least,
                          int64_t most) const {
  if (!has(key)) {
    return fallback;
  }
  const double value = number(key, 0);
  check(value == std::floor(value), key, "expected a whole number");
  check(value >= static_cast<double>(least), key, "expected at least ", least);
  check(value <= static_cast<double>(most), key, "that is too large; the limit is ", most);
  return static_cast<int64_t>(value);
}

double Settings::number(const std::string& key, double fallback) const {
  const Json* value = find(key);
  check(value == nullptr || value->is_number(), key, "expected a number");
  const double number = value == nullptr ? fallback : value->get<double>();
  check(std::abs(number) <= std::numeric_limits<float>::max(), key, "that is too large");
  return number;
}

double Settings::positive(const std::string& key, double fallback) const {
  const double value = number(key, fallback);
  check(value > 0, key, "expected a positive number");
  return value;
}

std::string Settings::text(const std::string& key, const std::string& fallback) const {
  const Json* value = find(key);
  check(value == nullptr || value->is_string(), key, "expected a string");
  return value == nullptr ? fallback : value->get<std::string>();
}

std::vector<std::string> Settings::texts(const std::string& key) const {
  const Json* list = find(key);
  if (list == nullptr) {
    return {};
  }
  check(list->is_array() && std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_string)),
        key, "expected a list of strings");
  return list->get<std::vector<std::string>>();
}

std::vector<int64_t> Settings::integers(const std::string& key) const {
  const Json* list = find(key);
  if (list == nullptr) {
    return {};
  }
  check(list->is_array() &&
            std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_number_integer)),
        key, "expected a list of whole numbers");
  return list->get<std::vector<int64_t>>();
}

Settings Settings::object(const std::string& key) const {
  const Json* value = find(key);
  check(value == nullptr || value->is_object(), key, "expected an object");
  static const Json empty = Json::object();
  return {std::shared_ptr<const Json>(object_, value == nullptr ? &empty : value),
          place_ + key + "."};
}

}  // namespace nybble
