#include "format/json_parser.h"

#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/json_limits.h"

namespace nybble {
namespace {

Json object_of(const std::vector<std::string>& keys, Json::array_t values) {
  constexpr size_t kFewKeys = 16;
  Json::object_t members;
  members.reserve(keys.size());  // growing would copy the values, since the keys are const
  std::unordered_map<std::string_view, Json*> places;
  for (size_t index = 0; index < keys.size(); ++index) {
    const std::string& key = keys[index];
    if (keys.size() <= kFewKeys) {
      members[key] = std::move(values[index]);
    } else if (Json*& place = places[key]; place == nullptr) {
      place = &members.emplace_back(key, std::move(values[index])).second;
    } else {
      *place = std::move(values[index]);
    }
  }
  return members;
}

/// The library quotes the whole of the token at fault, which may be the whole file.
std::string shortened(const std::string& message) {
  constexpr size_t kEachEnd = 160;
  if (message.size() <= 2 * kEachEnd) {
    return message;
  }
  return message.substr(0, kEachEnd) + "..." + message.substr(message.size() - kEachEnd);
}

class Builder final : public nlohmann::json_sax<Json> {
 public:
  Builder(std::string lead, MemberVisitor visit)
      : lead_(std::move(lead)), visit_(std::move(visit)) {}

  Json read(std::string_view text) {
    Json::sax_parse(text, this);
    return std::move(root_);
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }  // text has none
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return add(std::move(close().values)); }

  bool key(std::string& key) override {
    open_.back().keys.push_back(key);
    return true;
  }

  bool end_object() override {
    Open object = close();
    return add(object_of(object.keys, std::move(object.values)));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string message = error.what();  // it opens with a code in brackets
    fail(lead_, ": ", shortened(message.substr(message.find(' ') + 1)));
  }

 private:
  /// A list or an object whose end has not come.
  struct Open {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool open() {
    require(std::ssize(open_) < kDeepestJson, lead_, ": it is nested more than ", kDeepestJson,
            " levels deep");
    open_.emplace_back();
    return true;
  }

  Open close() {
    Open last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (visit_ && open_.size() == 1 && !open_.back().keys.empty()) {
      visit_(open_.back().keys.back(), value);
      open_.back().keys.clear();
    } else {
      open_.back().values.push_back(std::move(value));
    }
    return true;
  }

  std::string lead_;
  MemberVisitor visit_;
  std::vector<Open> open_;
  Json root_;
};

}  // namespace

Json parse_json(std::string_view text, const std::string& lead) {
  return Builder(lead, nullptr).read(text);
}

void for_each_member(std::string_view text, const std::string& lead, const MemberVisitor& visit) {
  require(Builder(lead, visit).read(text).is_object(), lead, ": expected an object");
}

}  // namespace nybble
