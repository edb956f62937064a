// std::regex backtracks, and recurses for each letter of the pattern and of the name. Nothing in
// its interface bounds either, so the name is read through an iterator that does.
#include "format/name_pattern.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <regex>

#include "core/error.h"

namespace nybble {
namespace {

constexpr int64_t kLongestPattern = 4096;
constexpr int64_t kMostGroups = 256;
constexpr int64_t kMostSteps = 1'000'000;
constexpr intptr_t kMostStack = intptr_t{1} << 20;

template <typename... Parts>
[[noreturn]] void refuse(const std::string& pattern, const Parts&... reason) {
  constexpr size_t kShown = 80;
  fail("the regular expression ", pattern.substr(0, kShown), pattern.size() > kShown ? "... " : " ",
       reason...);
}

/// No less than the pattern's length with each counted repeat written out, or past the limit.
int64_t expanded_length(const std::string& pattern) {
  int64_t length = std::ssize(pattern);
  for (size_t at = pattern.find('{'); at != std::string::npos && length <= kLongestPattern;
       at = pattern.find('{', at + 1)) {
    char* rest = nullptr;
    int64_t copies = std::strtoll(&pattern[at + 1], &rest, 10);
    if (*rest == ',') {
      copies = std::max<int64_t>(copies, std::strtoll(rest + 1, nullptr, 10));
    }
    copies = std::clamp<int64_t>(copies, 1, kLongestPattern);
    const bool repeats_one_letter =
        at > 0 && pattern[at - 1] != ')' && pattern[at - 1] != '}' &&
        std::string_view("*+?").find(pattern[at - 1]) == std::string::npos;
    length = repeats_one_letter ? length + copies : length * (copies + 1);
  }
  return length;
}

/// The library reads a count or a group's number with no check for overflow.
bool has_long_number(const std::string& pattern) {
  constexpr int kMostDigits = 9;
  int digits = 0;
  for (const char letter : pattern) {
    digits = letter >= '0' && letter <= '9' ? digits + 1 : 0;
    if (digits > kMostDigits) {
      return true;
    }
  }
  return false;
}

intptr_t stack_position() {
  return reinterpret_cast<intptr_t>(__builtin_frame_address(0));
}

struct Budget {
  const std::string* pattern = nullptr;
  int64_t steps = 0;
  intptr_t stack_start = stack_position();

  void spend() {
    if (++steps > kMostSteps || std::abs(stack_position() - stack_start) > kMostStack) {
      refuse(*pattern, "takes too long to match");
    }
  }
};

/// The matcher looks for the name's end at every turn, and each look is charged to the budget.
class Cursor {
 public:
  using iterator_category = std::bidirectional_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;

  Cursor() = default;
  Cursor(const char* at, Budget* budget) : at_(at), budget_(budget) {}

  reference operator*() const { return *at_; }
  Cursor operator++(int) { return {at_++, budget_}; }
  Cursor operator--(int) { return {at_--, budget_}; }

  Cursor& operator++() {
    ++at_;
    return *this;
  }

  Cursor& operator--() {
    --at_;
    return *this;
  }

  bool operator==(const Cursor& other) const {
    if (budget_ != nullptr) {
      budget_->spend();
    }
    return at_ == other.at_;
  }

 private:
  const char* at_ = nullptr;
  Budget* budget_ = nullptr;
};

}  // namespace

struct NamePattern::Compiled {
  std::string text;
  std::regex expression;
};

NamePattern::NamePattern(const std::string& pattern) {
  if (expanded_length(pattern) > kLongestPattern ||
      std::ranges::count(pattern, '(') > kMostGroups) {
    refuse(pattern, "is too long: the limits are ", kMostGroups, " groups and ", kLongestPattern,
           " characters, with counted repeats written out");
  }
  if (has_long_number(pattern)) {
    refuse(pattern, "holds a number that is too large");
  }
  try {
    compiled_ = std::make_shared<const Compiled>(Compiled{pattern, std::regex(pattern)});
  } catch (const std::regex_error& error) {
    refuse(pattern, "cannot be read: ", error.what());
  }
}

bool NamePattern::matches(std::string_view name) const {
  return run(name, true);
}

bool NamePattern::matches_start(std::string_view name) const {
  return run(name, false);
}

bool NamePattern::run(std::string_view name, bool whole) const {
  Budget budget{.pattern = &compiled_->text};
  const char* first = name.data();
  const Cursor begin(first, &budget);
  const Cursor end(first + name.size(), &budget);
  return whole ? std::regex_match(begin, end, compiled_->expression)
               : std::regex_search(begin, end, compiled_->expression,
                                   std::regex_constants::match_continuous);
}

}  // namespace nybble
