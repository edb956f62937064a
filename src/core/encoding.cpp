#include "core/encoding.h"

#include <cstdint>
#include <optional>

#include "core/error.h"

// iconv is not used, since it loads modules that small containers and cross sysroots lack.

namespace nybble {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr uint32_t kHighSurrogates = 0xD800;
constexpr uint32_t kLowSurrogates = 0xDC00;

struct WideEncoding {
  size_t width = 2;  ///< bytes in a unit
  bool big_endian = false;

  /// Takes a unit off the front, if a whole one is left.
  std::optional<uint32_t> take(std::string_view& bytes) const {
    if (bytes.size() < width) {
      return std::nullopt;
    }
    uint32_t unit = 0;
    for (size_t byte = 0; byte < width; ++byte) {
      unit = unit << 8 | static_cast<uint8_t>(bytes[big_endian ? byte : width - 1 - byte]);
    }
    bytes.remove_prefix(width);
    return unit;
  }
};

/// Nothing unless it is UTF-16 or UTF-32.
std::optional<WideEncoding> wide_encoding(std::string_view bytes) {
  if (bytes.size() < 2) {
    return std::nullopt;
  }
  if (bytes.starts_with("\xFF\xFE") || (bytes[0] != '\0' && bytes[1] == '\0')) {
    return WideEncoding{bytes.substr(2, 2) == "\0\0"sv ? 4U : 2U, false};
  }
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == '\0') {
    return WideEncoding{bytes[1] == '\0' ? 4U : 2U, true};
  }
  return std::nullopt;
}

bool is_among(uint32_t surrogates, uint32_t unit) {
  return unit >> 10 == surrogates >> 10;
}

/// Nothing if the character is cut short, or is not one of Unicode's.
std::optional<uint32_t> take_character(std::string_view& bytes, const WideEncoding& encoding) {
  const std::optional<uint32_t> first = encoding.take(bytes);
  if (!first || *first > 0x10FFFF || is_among(kLowSurrogates, *first)) {
    return std::nullopt;
  }
  if (!is_among(kHighSurrogates, *first)) {
    return first;
  }
  const uint32_t second = encoding.take(bytes).value_or(0);
  if (encoding.width != 2 || !is_among(kLowSurrogates, second)) {
    return std::nullopt;
  }
  return 0x10000 + ((*first - kHighSurrogates) << 10) + (second - kLowSurrogates);
}

void append_utf8(std::string& text, uint32_t character) {
  if (character < 0x80) {
    text += static_cast<char>(character);
    return;
  }
  const int following = 1 + int{character >= 0x800} + int{character >= 0x10000};
  text += static_cast<char>(0xFF80U >> following | character >> 6 * following);
  for (int left = following - 1; left >= 0; --left) {
    text += static_cast<char>(0x80 | (character >> 6 * left & 0x3F));
  }
}

std::string converted(std::string_view bytes, const WideEncoding& encoding, std::string_view name) {
  std::string text;
  for (std::string_view rest = bytes; !rest.empty();) {
    const size_t place = bytes.size() - rest.size();
    const std::optional<uint32_t> character = take_character(rest, encoding);
    if (!character) {
      fail(name, " starts as UTF-", 8 * encoding.width,
           " text, but is damaged or cut short at byte ", place);
    }
    append_utf8(text, *character);
  }
  return text;
}

}  // namespace

std::string as_utf8(std::string_view bytes, std::string_view name) {
  const std::optional<WideEncoding> encoding = wide_encoding(bytes);
  std::string text = encoding ? converted(bytes, *encoding, name) : std::string(bytes);
  if (text.starts_with(kByteOrderMark)) {
    text.erase(0, kByteOrderMark.size());
  }
  return text;
}

bool needs_recoding(std::string_view start) {
  return wide_encoding(start) || start.starts_with(kByteOrderMark);
}

}  // namespace nybble
