// The limits that docs/reference/limits.md states for levels.
#include <gmock/gmock.h>

#include "core/error.h"
#include "games/game.h"
#include "games/levels.h"
#include "games/solver.h"
#include "growth.h"

namespace nybble::platformer {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::string lines(int count, const std::string& line) {
  std::string text;
  for (int row = 0; row < count; ++row) {
    text += line + "\n";
  }
  return text;
}

TEST(LevelLimits, RowsAndColumns) {
  const auto parse = [](int rows, size_t columns) {
    return Level::parse(lines(rows - 1, std::string(columns, '-')) + std::string(columns, 'X'));
  };
  EXPECT_EQ(parse(64, 10'000).columns(), 10'000);
  const auto refused = ThrowsMessage<Error>(HasSubstr("the most is 64 lines of 10000"));
  EXPECT_THAT([&] { parse(65, 10); }, refused);
  EXPECT_THAT([&] { parse(2, 10'001); }, refused);
}

TEST(LevelLimits, AFileWithNoEndIsRefused) {
  EXPECT_THAT([] { Level::read("/dev/zero"); },
              ThrowsMessage<Error>(HasSubstr("has more than 4194304 bytes")));
}

TEST(LevelLimits, SolvingAndPlayingTakeLinearTime) {
  expect_linear(1000, [](int64_t columns) {
    return [columns] {
      Game game(flat_level(static_cast<int>(columns)));
      const auto moves = solve(game.level());
      for (const Buttons buttons : moves.value()) {
        game.step(buttons.direction > 0 ? "right run" : "wait");
        if (game.over()) {
          break;
        }
      }
      EXPECT_EQ(game.world().outcome, Outcome::kFlag);
    };
  });
}

}  // namespace
}  // namespace nybble::platformer
