#include "games/reply.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <vector>

namespace nybble::platformer {
namespace {

bool any_of(std::string_view word, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, word) != choices.end();
}

std::string_view without_reasoning(std::string_view reply) {
  constexpr std::string_view kClose = "</think>";
  if (const size_t close = reply.rfind(kClose); close != std::string_view::npos) {
    reply.remove_prefix(close + kClose.size());
  }
  return reply.substr(0, reply.find("<think>"));
}

/// Runs of letters, in lower case.
std::vector<std::string> words_of(std::string_view sentence) {
  std::vector<std::string> words;
  bool inside = false;
  for (const char letter : sentence) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool alphabetic = byte < 128 && std::isalpha(byte) != 0;
    if (alphabetic && !inside) {
      words.emplace_back();
    }
    if (alphabetic) {
      words.back() += static_cast<char>(std::tolower(byte));
    }
    inside = alphabetic;
  }
  return words;
}

struct Named {
  bool left = false;
  bool right = false;
  bool run = false;
  bool jump = false;
  bool wait = false;

  bool any() const { return left || right || run || jump || wait; }
};

Named buttons_named(std::string_view sentence) {
  const std::vector<std::string> words = words_of(sentence);
  // A gamepad's A and B count only in a bare list of buttons, since "a" is also a word.
  const bool bare = std::ranges::all_of(words, [](const std::string& word) {
    return any_of(word, {"a", "b", "left", "right", "run", "jump", "and", "press", "hold"});
  });

  Named named;
  std::string_view previous;
  for (const std::string& word : words) {
    if (!any_of(previous, {"no", "not", "t", "never"})) {  // "t" is what is left of "don't"
      named.left |= any_of(word, {"left", "back", "backward", "backwards"});
      named.right |= any_of(word, {"right", "forward", "forwards"});
      named.run |= any_of(word, {"run", "sprint", "dash"}) || (bare && word == "b");
      named.jump |= any_of(word, {"jump", "hop", "leap"}) || (bare && word == "a");
      named.wait |= any_of(word, {"wait", "none", "noop", "stop"});
    }
    previous = word;
  }
  return named;
}

}  // namespace

std::string spell(Buttons buttons) {
  if (buttons.direction == 0) {
    return buttons.jump ? "jump" : "wait";
  }
  return std::string(buttons.direction > 0 ? "right" : "left") + (buttons.run ? " run" : "") +
         (buttons.jump ? " jump" : "");
}

std::optional<Buttons> parse_reply(std::string_view reply) {
  Named last;
  for (std::string_view rest = without_reasoning(reply); !rest.empty();) {
    const size_t end = std::min(rest.find_first_of(".!?\n"), rest.size() - 1);
    if (const Named named = buttons_named(rest.substr(0, end + 1)); named.any()) {
      last = named;
    }
    rest.remove_prefix(end + 1);
  }
  if (!last.any() || (last.left && last.right)) {
    return std::nullopt;
  }
  const int direction = (last.right ? 1 : 0) - (last.left ? 1 : 0);
  return Buttons{.direction = direction, .run = last.run && direction != 0, .jump = last.jump};
}

}  // namespace nybble::platformer
