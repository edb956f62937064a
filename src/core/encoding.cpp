#include "core/encoding.h"

#include <iconv.h>

#include <cstdint>
#include <memory>

#include "core/error.h"

namespace nybble {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// Null unless it is UTF-16 or UTF-32.
const char* wide_encoding(std::string_view bytes) {
  if (bytes.size() < 2) {
    return nullptr;
  }
  if (bytes.starts_with("\xFF\xFE") || (bytes[0] != '\0' && bytes[1] == '\0')) {
    return bytes.substr(2, 2) == "\0\0"sv ? "UTF-32LE" : "UTF-16LE";
  }
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == '\0') {
    return bytes[1] == '\0' ? "UTF-32BE" : "UTF-16BE";
  }
  return nullptr;
}

std::string converted(std::string_view bytes, const char* encoding, std::string_view name) {
  iconv_t opened = ::iconv_open("UTF-8", encoding);
  require(reinterpret_cast<intptr_t>(opened) != -1, name, " is ", encoding,
          ", which this system cannot read: save it as UTF-8");
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, ::iconv_close);

  std::string text(bytes.size() / 2 * 3, '\0');  // two bytes of UTF-16 make at most three
  char* input = const_cast<char*>(bytes.data());
  char* output = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  ::iconv(converter.get(), &input, &unread, &output, &room);
  require(unread == 0, name, " starts as ", encoding, " text, but is damaged or cut short at byte ",
          bytes.size() - unread);
  text.resize(text.size() - room);
  return text;
}

}  // namespace

std::string as_utf8(std::string_view bytes, std::string_view name) {
  const char* encoding = wide_encoding(bytes);
  std::string text = encoding == nullptr ? std::string(bytes) : converted(bytes, encoding, name);
  if (text.starts_with(kByteOrderMark)) {
    text.erase(0, kByteOrderMark.size());
  }
  return text;
}

bool needs_recoding(std::string_view start) {
  return wide_encoding(start) != nullptr || start.starts_with(kByteOrderMark);
}

}  // namespace nybble
