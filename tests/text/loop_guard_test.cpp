#include "text/loop_guard.h"

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <utility>

#include "core/error.h"

namespace nybble {
namespace {

std::string prose(size_t bytes, unsigned seed) {
  const std::vector<std::string> words = {"the ",  "river ",  "turns ", "slowly ", "and ", "a ",
                                          "mill ", "stands ", "near ",  "it. ",    "so ",  "we "};
  std::mt19937 random(seed);
  std::string text;
  while (text.size() < bytes) {
    text += words[random() % words.size()];
  }
  return text;
}

std::string joined(int count, const std::function<std::string(int)>& part) {
  std::string text;
  for (int i = 0; i < count; ++i) {
    text += part(i);
  }
  return text;
}

std::string repeated(int count, const std::string& unit) {
  return joined(count, [&](int) { return unit; });
}

bool loops(const std::string& text) {
  return LoopGuard().feed(text);
}

TEST(LoopGuard, StopsABlockOfAnyLengthSoonAfterItStartsRepeating) {
  const std::string before = prose(40'000, 1);
  for (const size_t length : {4, 30, 200, 210, 1000, 6000}) {
    const std::string block = prose(length, 2);
    LoopGuard guard;
    EXPECT_FALSE(guard.feed(before + repeated(3, block)));
    EXPECT_EQ(guard.reason(), "");
    EXPECT_TRUE(guard.feed(repeated(length < 100 ? 400 : 8, block))) << length;
    EXPECT_LE(guard.offset() - before.size(), std::max<size_t>(1100, 10 * block.size()));
    EXPECT_NE(guard.reason(), "");
    EXPECT_TRUE(guard.feed("It stays tripped."));
  }
}

TEST(LoopGuard, StopsOtherKindsOfLoop) {
  std::mt19937 random(3);
  EXPECT_TRUE(loops(joined(200, [&](int) { return prose(70, random() % 4); })));
  EXPECT_TRUE(loops(joined(60, [](int i) { return str(i + 1, ". Check the sum again.\n"); })));
  EXPECT_TRUE(loops(repeated(60, "等等，让我再想一想。")));
  for (const char* unit : {"!", "\n", "0", "1, ", "─"}) {
    EXPECT_TRUE(loops(repeated(4200, unit))) << unit;
  }
}

TEST(LoopGuard, LeavesTablesListsAndCodeAlone) {
  const std::vector<std::function<std::string(int)>> rows = {
      [](int i) { return str("| ", i, " | yes | no | not applicable | not applicable |\n"); },
      [](int i) { return str(i, ". On day ", i, " she has one more apple than before.\n"); },
      [](int i) { return str("  {\"id\": ", i, ", \"active\": true, \"role\": \"member\"},\n"); },
      [](int i) { return str("def test_", i, "():\n    assert parse(load(", i, ")) is None\n\n"); },
      [](int i) { return str(i, "\n"); },
      [](int i) { return str(i, ".5\n"); },
  };
  for (const auto& row : rows) {
    EXPECT_FALSE(loops(joined(2000, row))) << row(1);
  }
  EXPECT_FALSE(loops(repeated(32, str("[", repeated(31, "0, "), "0],\n"))));
  EXPECT_FALSE(loops(repeated(1000, "─")));
  const std::string draft = prose(1500, 4);
  EXPECT_FALSE(loops(joined(12, [&](int i) { return draft + prose(600, 10 + i); })));
}

TEST(LoopGuard, TripsAtTheSameByteHoweverTheTextIsSplit) {
  std::mt19937 random(5);
  for (unsigned trial = 0; trial < 40; ++trial) {
    const std::string block = prose(1 + random() % 300, trial) + "\n";
    const std::string text = prose(random() % 2000, trial + 100) +
                             joined(400, [&](int i) { return str(i, ") ", block); });
    LoopGuard whole;
    ASSERT_TRUE(whole.feed(text));
    LoopGuard pieces;
    for (size_t at = 0; at < text.size();) {
      const size_t length = random() % (2 + trial);
      const bool tripped = pieces.feed(std::string_view(text).substr(at, length));
      at += length;
      ASSERT_EQ(tripped, std::cmp_greater_equal(at, whole.offset()));
    }
    EXPECT_EQ(pieces.offset(), whole.offset());
    EXPECT_EQ(pieces.reason(), whole.reason());
  }
}

}  // namespace
}  // namespace nybble
