#include "games/generator.h"

#include <gtest/gtest.h>

#include <set>
#include <string>
#include <vector>

#include "core/error.h"
#include "games/levels.h"
#include "games/solver.h"

namespace nybble::platformer {
namespace {

Outcome outcome_of(const Level& level, const std::vector<Buttons>& moves) {
  World world = start_world(level);
  for (const Buttons buttons : moves) {
    play_turn(level, world, buttons);
  }
  return world.outcome;
}

TEST(Generator, LevelsHoldEveryObstacleAndNeedThought) {
  for (const int length : {48, 64, 200}) {
    for (int seed = 0; seed < 60; ++seed) {
      const Level level = generate_level(seed, {.length = length, .difficulty = 1 + seed % 3});
      const std::string text = level.text();
      SCOPED_TRACE(text);
      const std::string ground = text.substr(text.size() - length - 1);
      const std::string above = text.substr(text.size() - 2 * (length + 1), length);
      EXPECT_EQ(level.columns(), length);
      EXPECT_NE(ground.find("--"), std::string::npos);
      for (const char* obstacle : {"[]", "XX", "E"}) {
        EXPECT_NE(above.find(obstacle), std::string::npos) << obstacle;
      }
      EXPECT_EQ(outcome_of(level, solve(level, seed).value_or(std::vector<Buttons>{})),
                Outcome::kFlag);
      for (const Buttons buttons : kMoves) {
        EXPECT_NE(outcome_of(level, std::vector(1000, buttons)), Outcome::kFlag);
      }
    }
  }
}

TEST(Generator, CoursesAreVariedAndCanBeFinished) {
  int caves = 0;
  int treetops = 0;
  int tall_staircases = 0;
  int pairs = 0;
  for (int seed = 0; seed < 45; ++seed) {
    const int length = seed < 30 ? 200 : 48;
    const Level level = generate_level(seed, {.length = length, .difficulty = 4});
    SCOPED_TRACE(level.text());
    EXPECT_EQ(level.columns(), length);
    EXPECT_EQ(outcome_of(level, solve(level).value_or(std::vector<Buttons>{})), Outcome::kFlag);
    int roofed = 0;
    int floorless = 0;
    bool tall = false;
    for (int column = 0; column < length; ++column) {
      roofed += level.solid(column, 11) ? 1 : 0;
      floorless += level.solid(column, 0) ? 0 : 1;
      tall |= column > length - 30 && level.solid(column, 1) && level.solid(column, 8);
    }
    caves += roofed > 100 ? 1 : 0;
    treetops += floorless > 70 ? 1 : 0;
    tall_staircases += tall ? 1 : 0;
    pairs += level.text().find("EE") != std::string::npos ? 1 : 0;
  }
  for (const int count : {caves, treetops, tall_staircases, pairs}) {
    EXPECT_GE(count, 5);
  }
}

TEST(Generator, HeldOutLevelsAreNeverTrainingLevels) {
  std::set<std::string> training;
  for (int seed = 0; seed < 2000; ++seed) {
    training.insert(generate_level(seed, {.length = 48}).text());
  }
  EXPECT_GT(training.size(), 1000U);  // even the shortest levels are mostly distinct
  for (int seed = 0; seed < 500; ++seed) {
    EXPECT_FALSE(training.contains(generate_level(seed, {.length = 48, .held_out = true}).text()));
  }
}

TEST(Generator, IsAFunctionOfItsSeed) {
  EXPECT_EQ(generate_level(7).text(), generate_level(7).text());
  EXPECT_NE(generate_level(7).text(), generate_level(8).text());
}

TEST(Generator, RefusesOptionsOutOfRange) {
  EXPECT_THROW(generate_level(0, {.length = 47}), Error);
  EXPECT_THROW(generate_level(0, {.length = 1001}), Error);
  EXPECT_THROW(generate_level(0, {.difficulty = 0}), Error);
  EXPECT_THROW(generate_level(0, {.difficulty = 5}), Error);
}

TEST(Solver, FinishesTheLongestLevels) {
  const Level level = generate_level(0, {.length = 1000, .difficulty = 3});
  EXPECT_EQ(outcome_of(level, solve(level, 5).value_or(std::vector<Buttons>{})), Outcome::kFlag);
}

TEST(Solver, BacksOutOfADeadEnd) {
  const Level level = level_of({"------------------------",  //
                                "------------------------",  //
                                "------XXXXXXXXXXX-------",  //
                                "----------------X-------",  //
                                "-----------P----X------F",  //
                                "XXXXXXXXXXXXXXXXXXXXXXXX"});
  EXPECT_EQ(outcome_of(level, solve(level).value_or(std::vector<Buttons>{})), Outcome::kFlag);
}

TEST(Solver, GivesUpOnAPitTooWide) {
  EXPECT_FALSE(solve(level_of({"P---------------------F", "XXXXXX--------------XXX"})));
}

TEST(Solver, VariesWithItsSeed) {
  const Level level = generate_level(0);
  EXPECT_EQ(solve(level, 1), solve(level, 1));
  EXPECT_NE(solve(level, 1), solve(level, 2));
}

}  // namespace
}  // namespace nybble::platformer
