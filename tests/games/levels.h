#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "games/level.h"

namespace nybble::platformer {

inline Level level_of(std::initializer_list<std::string_view> rows) {
  std::string text;
  for (const std::string_view row : rows) {
    text += std::string(row) + '\n';
  }
  return Level::parse(text);
}

inline Level flat_level(int columns = 60) {
  return level_of({"-P" + std::string(columns - 3, '-') + "F", std::string(columns, 'X')});
}

}  // namespace nybble::platformer
