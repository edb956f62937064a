#include "games/game.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/random.h"
#include "games/generator.h"
#include "games/levels.h"
#include "games/observation.h"
#include "games/reply.h"

namespace nybble::platformer {
namespace {

Game played(const Level& level, std::string_view reply) {
  Game game(level);
  while (!game.over()) {
    game.step(reply);
  }
  return game;
}

std::string first_sight(std::initializer_list<std::string_view> rows) {
  return Game(level_of(rows)).observation();
}

TEST(Observation, NamesWhatIsAheadNearestFirst) {
  EXPECT_EQ(Game(flat_level()).observation(), "Still. On the ground. All clear.");
  EXPECT_EQ(first_sight({"--------<>------------",  //
                         "P-----E-[]-----------F",  //
                         "XX--XXXXXXXXXXXXXXXXXX"}),
            "Still. On the ground. Pit in 1, 2 wide. Pipe in 7, 2 high. Enemy in 5, coming.");
  EXPECT_EQ(first_sight({"-----E----",  //
                         "----XX----",  //
                         "P--XXX---F",  //
                         "XXXXXXXXXX"}),
            "Still. On the ground. Stairs in 2, 2 high. Drop in 5, 2 deep. Flag in 8. "
            "Enemy in 4, 2 higher, coming.");
}

TEST(Observation, SeesPlatformsWallsAndCeilings) {
  EXPECT_EQ(first_sight({"--------X--------F",  //
                         "--------X---------",  //
                         "-----XXXXXXXXXXXXX",  //
                         "P-----------------",  //
                         "XX----------------"}),
            "Still. On the ground. Pit in 1, 3 wide, 2 higher. Wall in 7, 2 high. "
            "Drop in 8, 2 deep.");
  EXPECT_EQ(first_sight({"---SSS------------",  //
                         "------------------",  //
                         "P----------------F",  //
                         "XXXXXXXXXXXXXXXXXX"}),
            "Still. On the ground. Ceiling in 2, 2 up.");
}

TEST(Observation, TellsMotionInTheAir) {
  Game game(level_of({"P--------------------------------F", "XXXXXXXX----XXXXXXXXXXXXXXXXXXXXXX"}));
  for (const char* reply : {"right run", "right run", "right run", "right run jump"}) {
    game.step(reply);
  }
  EXPECT_EQ(game.observation(), "Running right. Rising at height 3. Pit in 0, 4 wide.");
  game.step("right run");
  EXPECT_EQ(game.observation(), "Running right. Falling over a pit. Land in 2, 2 lower.");
}

TEST(Reply, EveryMoveReadsBackAsItself) {
  for (const Buttons buttons : kMoves) {
    EXPECT_EQ(parse_reply(spell(buttons)), buttons);
  }
}

TEST(Reply, IsReadTolerantly) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"  Right, JUMP!\n", "right jump"},
      {"**jump + run + right**", "right run jump"},
      {R"({"buttons": ["right", "run"]})", "right run"},
      {"right+A+B", "right run jump"},
      {"There is a pit, so I go right", "right"},
      {"I could go left. But the flag is ahead.\nAnswer: right jump. Good luck!", "right jump"},
      {"<think>left? left.</think>right", "right"},
      {"left, maybe</think>\n\nright run", "right run"},
      {"right, and don't jump", "right"},
      {"run", "wait"},
  };
  for (const auto& [reply, meaning] : cases) {
    EXPECT_EQ(spell(parse_reply(reply).value_or(kMoves.back())), meaning) << reply;
  }
  for (const char* reply : {"", "a bright idea", "left right", "<think>right", "\xFF\xFE"}) {
    EXPECT_FALSE(parse_reply(reply)) << reply;
  }
}

TEST(Game, CountsInvalidRepliesAndPressesNothing) {
  Game game(flat_level());
  game.step("banana");
  game.step("wait");
  EXPECT_EQ(game.invalid_replies(), 1);
  EXPECT_EQ(game.world().frame, 2 * kFramesPerTurn);
  EXPECT_EQ(game.progress(), 0);
}

TEST(Game, PromptsRepeatTheStatedWindow) {
  Game game(flat_level(), 2);
  EXPECT_EQ(game.prompt().size(), 2U);
  for (const char* reply : {"left", "Go RIGHT!", "jump"}) {
    game.step(reply);
  }
  const std::vector<Message> prompt = game.prompt();
  ASSERT_EQ(prompt.size(), 6U);
  EXPECT_EQ(prompt[0].content, rules());
  EXPECT_EQ(prompt[1].content, game.observations()[1]);
  EXPECT_EQ(prompt[2].role, "assistant");
  EXPECT_EQ(prompt[2].content, "right");
  EXPECT_EQ(prompt[5].content, game.observation());
  EXPECT_THROW(Game(flat_level(), -1), Error);
}

TEST(Game, AFlagTouchedMidTurnEndsItAtOnceWithOneBonus) {
  Game game = played(flat_level(), "right run");
  ASSERT_EQ(game.world().outcome, Outcome::kFlag);
  ASSERT_NE(game.world().frame % kFramesPerTurn, 0);
  EXPECT_LT(game.world().player.x - goal_x(game.level()), kRunSpeed);
  EXPECT_DOUBLE_EQ(game.reward(), 1 - 0.25 * 6 / 21 + 1);  // 6 of 21 seconds
  EXPECT_THROW(game.step("right"), Error);
  EXPECT_EQ(played(flat_level(), "right run jump").world().outcome, Outcome::kFlag);
}

TEST(Game, SoonerIsBetter) {
  EXPECT_GT(played(flat_level(), "right run").reward(), played(flat_level(), "right").reward());
}

TEST(Game, DyingEarlyNeverBeatsGettingAsFarLater) {
  Random random(2);
  const Level level = generate_level(3);
  std::vector<std::pair<double, double>> runs;  // progress, reward
  for (int attempt = 0; attempt < 300; ++attempt) {
    Game game(level);
    while (!game.over()) {
      game.step(spell(kMoves[random.between(0, 3 + attempt % 7)]));
    }
    if (game.world().outcome != Outcome::kFlag) {
      runs.emplace_back(game.progress(), game.reward());
    }
  }
  std::ranges::sort(runs);
  EXPECT_TRUE(std::ranges::is_sorted(runs, {}, &std::pair<double, double>::second));
  EXPECT_EQ(played(level, "wait").reward(), -kTimePenalty);
  EXPECT_GT(runs.back().second, 0.5 - kTimePenalty);
}

TEST(Game, AReplayEndsWhereTheGameDid) {
  const Game game = played(generate_level(4), "right run jump");
  const std::vector<Frame> frames = game.replay();
  EXPECT_EQ(std::ssize(frames), game.world().frame + 1);
  EXPECT_EQ(frames.back().world, game.world());
  EXPECT_EQ(frames.back().turn + 1, std::ssize(game.moves()));
}

}  // namespace
}  // namespace nybble::platformer
