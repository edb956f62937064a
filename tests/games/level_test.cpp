#include "games/level.h"

#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "games/levels.h"

namespace nybble::platformer {
namespace {

std::string error_of(std::string_view text) {
  try {
    Level::parse(text, "map.txt");
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(Level, ReadsEveryKindOfTile) {
  const Level level = level_of({"--S?QBb-o-<>--",  //
                                "------E---[]--",  //
                                "XXXXXXXX-XXXXX"});
  for (int column = 2; column <= 6; ++column) {
    EXPECT_TRUE(level.solid(column, 2));
    EXPECT_FALSE(level.pipe(column, 2));
  }
  EXPECT_FALSE(level.solid(8, 2));
  EXPECT_FALSE(level.solid(8, 0));
  EXPECT_TRUE(level.solid(10, 1) && level.pipe(10, 1) && level.pipe(11, 2));
  ASSERT_EQ(level.enemies().size(), 1U);
  EXPECT_EQ(level.enemies()[0], (Cell{6, 1}));
}

TEST(Level, StartsOnTheLowestFloorAndNotOnAWallOrRoof) {
  const Level level = level_of({"------------",  //
                                "S--SSSSSSSSS",  //
                                "S-----------",  //
                                "XXXXXXXXXXXX"});
  EXPECT_EQ(level.start(), (Cell{1, 1}));
  EXPECT_EQ(level.flag(), (Cell{11, 1}));
}

TEST(Level, PutsNoMarkerInAClosedPocket) {
  const Level level = level_of({"--------------------",  //
                                "SSSS------------SSSS",  //
                                "-S-S------------S--S",  //
                                "-S-S------------S--S",  //
                                "XXXXXXXXXXXXXXXXXXXX"});
  EXPECT_EQ(level.start(), (Cell{4, 1}));
  EXPECT_EQ(level.flag(), (Cell{15, 1}));
}

TEST(Level, ATunnelIsNotAPocket) {
  EXPECT_EQ(level_of({"XXXX", "----", "XXXX"}).start(), (Cell{0, 1}));
  EXPECT_EQ(level_of({"------------", "XXXXXXXXXXXX", "X----------X", "XXXXXXXXXXXX"}).start(),
            (Cell{1, 1}));
}

TEST(Level, PutsTheFlagOnALastLoneBlock) {
  EXPECT_EQ(level_of({"----------------", "---X--------X---", "XXXXXXXXXXXXXXXX"}).flag(),
            (Cell{12, 2}));
  EXPECT_EQ(level_of({"----------------", "---X------------", "XXXXXXXXXXXXXX--"}).flag(),
            (Cell{13, 1}));
}

TEST(Level, MarkersOverrideInferenceAndSurviveARoundTrip) {
  const std::string text = "---P---F--\n-E-X----X-\nXXXXXXXXXX\n";
  const Level level = Level::parse(text);
  EXPECT_EQ(level.start(), (Cell{3, 2}));
  EXPECT_EQ(level.flag(), (Cell{7, 2}));
  EXPECT_EQ(level.text(), text);
}

TEST(Level, AcceptsWindowsText) {
  EXPECT_EQ(Level::parse("\xEF\xBB\xBF-----\r\nXXXXX\r\n\r\n").text(), "P---F\nXXXXX\n");
}

TEST(Level, AcceptsUtf16BlankLinesAndBareCarriageReturns) {
  std::string wide = "\xFF\xFE";
  for (const char letter : std::string_view("-----\r\nXXXXX\r\n")) {
    wide += {letter, '\0'};
  }
  for (const std::string& text :
       std::vector<std::string>{wide, "\n \n-----\n\nXXXXX", "-----\rXXXXX\r"}) {
    EXPECT_EQ(Level::parse(text).text(), "P---F\nXXXXX\n");
  }
}

TEST(Level, ErrorsNameThePlace) {
  const auto expect_error = [](std::string_view text, std::string_view start) {
    EXPECT_TRUE(error_of(text).starts_with(start)) << error_of(text);
  };
  expect_error("-----\nXX#XX\n", "map.txt, line 2, column 3: '#' is not a tile");
  expect_error("--\xC3\xA9-\nXXXXX\n", "map.txt, line 1, column 3: a character outside ASCII");
  expect_error("-\t--\nXXXX\n", "map.txt, line 1, column 2: a tab is not");
  expect_error("-----\nXXX\n", "map.txt, line 2, column 4: this line has 3 tiles");
  expect_error("P--F-\n---P-\nXXXXX\n", "map.txt, line 2, column 4: a second 'P'");
  expect_error("\n-----\n\nXXX\n", "map.txt, line 4, column 4: this line has 3 tiles, but line 2");
  expect_error("\nP--F-\n\n---P-\nXXXXX\n", "map.txt, line 4, column 4: a second 'P'");
  expect_error("\n\n", "map.txt is empty");
  expect_error("-----\n-----\n", "map.txt has nowhere to stand");
  expect_error("XXXXX\n", "map.txt has nowhere to stand");
  expect_error("-F-P-\nXXXXX\n", "map.txt: the start is in column 4");
  expect_error(std::string(10001, 'X'), "map.txt has 1 lines of 10001 tiles");
  EXPECT_THROW(Level::read("no/such/level.txt"), Error);
}

}  // namespace
}  // namespace nybble::platformer
