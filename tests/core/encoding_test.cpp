#include "core/encoding.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/error.h"

namespace nybble {
namespace {

/// The compiler's own encoding of a literal, as a file would hold it.
template <typename Unit>
std::string stored(std::basic_string_view<Unit> text, bool big_endian) {
  std::string bytes;
  for (const Unit unit : text) {
    for (size_t byte = 0; byte < sizeof(Unit); ++byte) {
      bytes += static_cast<char>(unit >> 8 * (big_endian ? sizeof(Unit) - 1 - byte : byte));
    }
  }
  return bytes;
}

TEST(Encoding, EveryUnicodeFormGivesTheSameText) {
  const std::string expected = "{é空😀\r\n";
  const std::u16string_view narrow = u"\uFEFF{é空😀\r\n";
  const std::u32string_view wide = U"\uFEFF{é空😀\r\n";
  EXPECT_EQ(as_utf8(expected, "file"), expected);
  EXPECT_EQ(as_utf8("\xEF\xBB\xBF" + expected, "file"), expected);
  for (const bool big_endian : {false, true}) {
    for (const size_t without_mark : {0, 1}) {
      EXPECT_EQ(as_utf8(stored(narrow.substr(without_mark), big_endian), "file"), expected);
      EXPECT_EQ(as_utf8(stored(wide.substr(without_mark), big_endian), "file"), expected);
    }
  }
  EXPECT_EQ(as_utf8("", "file"), "");
  EXPECT_EQ(as_utf8("\xFF\xFE", "file"), "");
}

TEST(Encoding, CharactersAtTheEdgesOfEachLength) {
#define EDGES "{\x7F\u0080\u07FF\u0800\uD7FF\uE000\uFFFF\U00010000\U0010FFFF"
  EXPECT_EQ(as_utf8(stored(std::u16string_view(u"" EDGES), true), "file"), EDGES);
  EXPECT_EQ(as_utf8(stored(std::u32string_view(U"" EDGES), false), "file"), EDGES);
#undef EDGES
}

TEST(Encoding, WhatIsNoCharacterIsRefused) {
  for (const std::u16string_view text : {u"{\xD800{", u"{\xDC00", u"{\xDC00\xD800"}) {
    EXPECT_THROW(as_utf8(stored(text, false), "file"), Error);
  }
  for (const std::u32string_view text : {U"{\xD800\xDC00", U"{\x110000"}) {
    EXPECT_THROW(as_utf8(stored(text, false), "file"), Error);
  }
}

TEST(Encoding, TextThatEndsWithinACharacterIsNamed) {
  const std::string bytes = stored(std::u16string_view(u"\uFEFFa😀"), false);
  for (const size_t size : {5, 6, 7}) {
    EXPECT_THAT([&] { as_utf8(bytes.substr(0, size), "a.json"); },
                testing::ThrowsMessage<Error>(
                    testing::AllOf(testing::HasSubstr("a.json"), testing::HasSubstr("at byte 4"))));
  }
}

}  // namespace
}  // namespace nybble
