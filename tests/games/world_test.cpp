#include "games/world.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/random.h"
#include "games/generator.h"
#include "games/levels.h"

namespace nybble::platformer {
namespace {

constexpr Buttons kWalk = {.direction = 1};
constexpr Buttons kRun = {.direction = 1, .run = true};

World after(const Level& level, Buttons buttons, int turns) {
  World world = start_world(level);
  for (int turn = 0; turn < turns; ++turn) {
    play_turn(level, world, buttons);
  }
  return world;
}

struct Arc {
  double height = 0;  // in tiles
  double length = 0;
};

Arc jump(Buttons gait, bool held) {
  const Level level = flat_level();
  World world = after(level, gait, 4);
  const Body from = world.player;
  int top = from.y;
  gait.jump = true;
  do {
    play_turn(level, world, gait, [&](const World& now) { top = std::max(top, now.player.y); });
    gait.jump = held;
  } while (!world.player.grounded);
  return {static_cast<double>(top - from.y) / kTile,
          static_cast<double>(world.player.x - from.x) / kTile};
}

TEST(World, SpeedBuildsUpAndDiesAway) {
  const Level level = flat_level();
  EXPECT_LT(after(level, kWalk, 1).player.vx, kWalkSpeed);
  EXPECT_EQ(after(level, kWalk, 3).player.vx, kWalkSpeed);
  World world = after(level, kRun, 3);
  EXPECT_EQ(world.player.vx, kRunSpeed);
  play_turn(level, world, {});
  EXPECT_GT(world.player.vx, 0);
  play_turn(level, world, {});
  play_turn(level, world, {});
  EXPECT_EQ(world.player.vx, 0);
}

TEST(World, JumpsAreAsTheRulesSay) {
  EXPECT_NEAR(jump(kWalk, false).length, 4, 0.5);
  EXPECT_NEAR(jump(kRun, false).length, 6, 0.5);
  EXPECT_GT(jump({}, false).height, 3);
  EXPECT_GT(jump({}, true).height, 4);
  EXPECT_LT(jump({}, true).height, 5);
  EXPECT_GT(jump(kRun, true).height, 5);
  EXPECT_GT(jump(kRun, true).length, 8);
}

TEST(World, ATurnEndsOnLanding) {
  const Level level = level_of({"P----F", "------", "XXXXXX"});
  const World world = after(level, {}, 1);
  EXPECT_TRUE(world.player.grounded);
  EXPECT_LT(world.frame, kFramesPerTurn);
}

TEST(World, WallsAndCeilingsStopThePlayer) {
  const Level level = level_of({"XXXXXXXXXX", "----X-----", "-P--X----F", "XXXXXXXXXX"});
  EXPECT_EQ(after(level, kRun, 6).player.x, 4 * kTile - kBodyWidth);
  EXPECT_EQ(after(level, {.direction = -1}, 6).player.x, 0);
  World world = start_world(level);
  int top = 0;
  play_turn(level, world, {.jump = true}, [&](const World& w) { top = std::max(top, w.player.y); });
  EXPECT_EQ(top, 3 * kTile - kBodyHeight);
}

TEST(World, PitsEnemiesAndTheClockEndARun) {
  EXPECT_EQ(after(level_of({"P--------F", "XXX----XXX"}), kWalk, 50).outcome, Outcome::kPit);
  EXPECT_EQ(after(level_of({"P----E---F", "XXXXXXXXXX"}), kWalk, 50).outcome, Outcome::kEnemy);
  const World idle = after(flat_level(), {}, 1000);
  EXPECT_EQ(idle.outcome, Outcome::kClock);
  EXPECT_EQ(idle.frame, clock_seconds(flat_level()) * kFramesPerSecond);
}

TEST(World, FallingOnAnEnemyFlattensIt) {
  const Level level = level_of({"-P-------F", "----------", "XEX-------", "XXXXXXXXXX"});
  ASSERT_EQ(start_world(level).enemies.size(), 1U);
  const World world = after(level, {}, 4);
  EXPECT_EQ(world.outcome, Outcome::kPlaying);
  EXPECT_TRUE(world.enemies.empty());
}

TEST(World, EnemiesTurnAtWallsAndFallIntoPits) {
  const World turned = after(level_of({"P--X-E------F", "XXXXXXXXXXXXX"}), {}, 4);
  ASSERT_EQ(turned.enemies.size(), 1U);
  EXPECT_GT(turned.enemies[0].vx, 0);
  const World fallen = after(level_of({"P----E------F", "XXX--XXXXXXXX"}), {}, 8);
  EXPECT_TRUE(fallen.enemies.empty());
  EXPECT_EQ(fallen.outcome, Outcome::kPlaying);
}

TEST(World, NoBodyEverEntersATile) {
  Random random(1);
  for (int seed = 0; seed < 100; ++seed) {
    const Level level = generate_level(seed, {.length = 100, .difficulty = 3});
    const auto check = [&](const Body& body) {
      for (const int x : {body.x, body.x + kBodyWidth - 1}) {
        for (const int y : {body.y, body.y + kBodyHeight - 1}) {
          ASSERT_FALSE(level.solid(tile_of(x), tile_of(y))) << "level " << seed;
        }
      }
    };
    for (World world = start_world(level); world.outcome == Outcome::kPlaying;) {
      play_turn(level, world, kMoves[random.between(0, 6)], [&](const World& now) {
        check(now.player);
        std::ranges::for_each(now.enemies, check);
      });
    }
  }
}

}  // namespace
}  // namespace nybble::platformer
