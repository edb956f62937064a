#include "text/loop_guard.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <functional>
#include <random>
#include <set>
#include <unordered_map>
#include <utility>

#include "seeds.h"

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

/// The documented rule, on whole passages and one span at a time, for ASCII text with no numbers.
/// The bytes that are read until the text loops; more than it has if it never does.
size_t bytes_until_loop(const std::string& text) {
  constexpr size_t kPassage = 64;
  const std::string padded = std::string(kPassage, '\0') + text;
  const auto passage = [&](size_t end) { return std::string_view(padded).substr(end, kPassage); };
  size_t first = text.size() + 1;
  for (size_t span = 1024; span <= 32768 && span < first; span *= 2) {
    std::unordered_map<std::string_view, int> passages;
    size_t letters = 0;
    for (size_t end = 1; end < first; ++end) {
      ++passages[passage(end)];
      letters += std::isalpha(text[end - 1]) != 0 ? 1 : 0;
      if (end > span) {
        letters -= std::isalpha(text[end - span - 1]) != 0 ? 1 : 0;
        if (--passages[passage(end - span)] == 0) {
          passages.erase(passage(end - span));
        }
      }
      const bool wordy = 2 * letters >= span;
      if (end >= span && (wordy || span >= 4096) && passages.size() * (wordy ? 5 : 16) <= span) {
        first = end;
      }
    }
  }
  return first;
}

TEST(LoopGuard, TripsWhereItsRuleSays) {
  std::set<std::string> reasons;
  for_seeds(16, [&](Random& random) {
    const auto fresh = [&](int bytes, int symbols_in_ten) {
      return joined(bytes, [&](int) {
        const bool symbol = random.between(1, 10) <= symbols_in_ten;
        return pick(random, {symbol ? "-" : "a", symbol ? "\n" : "b"});
      });
    };
    std::vector<std::string> blocks(random.between(1, 3));
    const int length = 40 << random.between(0, 5);
    const int symbols_in_ten = pick(random, {1, 1, 5, 9});
    std::ranges::generate(blocks, [&] { return fresh(random.between(1, length), symbols_in_ten); });
    std::string text = fresh(chance(random, 8) ? 34'000 : random.between(0, 2000), 1);
    text += joined(40, [&](int) { return blocks[random.bits() % blocks.size()]; });

    LoopGuard guard;
    const size_t expected = bytes_until_loop(text);
    EXPECT_EQ(guard.feed(text), expected <= text.size());
    EXPECT_EQ(guard.offset(), std::min(expected, text.size()));
    reasons.insert(guard.reason());
  });
  EXPECT_GE(reasons.size(), 4);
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
