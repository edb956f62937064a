#include "games/generator.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/random.h"
#include "games/course.h"
#include "games/solver.h"
#include "games/world.h"

namespace nybble::platformer {
namespace {

constexpr int kRows = 14;
constexpr int kShortest = 48;
constexpr int kLongest = 1000;
constexpr int kRunUp = 5;   // clear columns at the start
constexpr int kRunOut = 5;  // and at the end, with the flag among them
constexpr uint64_t kHeldOutOneIn = 4;
constexpr int kCourses = 4;  // the difficulty that course.h lays out

struct Range {
  int low;
  int high;
};

struct Difficulty {
  Range gap;  ///< flat ground between obstacles
  Range pit;
  Range pipe;
  Range stairs;
  Range enemies;  ///< in a row
  bool extras;    ///< overhead blocks, and pits between stairs
};

constexpr std::array<Difficulty, 3> kDifficulties = {{
    {.gap = {5, 7}, .pit = {2, 3}, .pipe = {2, 3}, .stairs = {2, 3}, .enemies = {1, 1}},
    {.gap = {3, 6}, .pit = {3, 5}, .pipe = {2, 4}, .stairs = {2, 4}, .enemies = {1, 2}},
    {.gap = {3, 6},
     .pit = {2, 5},
     .pipe = {2, 4},
     .stairs = {2, 6},
     .enemies = {1, 3},
     .extras = true},
}};

enum class Obstacle : uint8_t { kPit, kPipe, kStairs, kEnemies, kBlocks, kSplitStairs };

/// Lays a level out from left to right. A column is a string of tiles, bottom first.
class Draft {
 public:
  Draft(uint64_t seed, const Difficulty& difficulty) : random_(seed), difficulty_(difficulty) {}

  std::string lay_out(int length) {
    repeat(kRunUp, "X");
    columns_[1] = "XP";
    while (true) {
      const size_t before = columns_.size();
      add(deal());
      if (std::ssize(columns_) > length - kRunOut) {
        columns_.resize(before);
        break;
      }
      repeat(draw(difficulty_.gap), "X");
    }
    columns_.resize(length, "X");
    columns_[length - 2] = "XF";

    std::string text;
    for (int height = kRows - 1; height >= 0; --height) {
      for (const std::string& column : columns_) {
        text += height < std::ssize(column) ? column[height] : '-';
      }
      text += '\n';
    }
    return text;
  }

 private:
  int draw(Range range) { return random_.between(range.low, range.high); }

  void repeat(int count, const std::string& column) {
    columns_.insert(columns_.end(), count, column);
  }

  /// Obstacles come from a deck, so that even a short level is varied.
  Obstacle deal() {
    using enum Obstacle;
    if (deck_.empty()) {
      deck_ = {kPit, kPit, kPipe, kStairs, kEnemies};
      if (difficulty_.extras) {
        deck_.insert(deck_.end(), {kEnemies, kBlocks, kSplitStairs});
      }
    }
    std::swap(deck_[random_.between(0, static_cast<int>(deck_.size()) - 1)], deck_.back());
    const Obstacle obstacle = deck_.back();
    deck_.pop_back();
    return obstacle;
  }

  void add(Obstacle obstacle) {
    switch (obstacle) {
      case Obstacle::kPit:
        repeat(draw(difficulty_.pit), "");
        break;
      case Obstacle::kPipe: {
        const int shaft = draw(difficulty_.pipe) - 1;
        columns_.push_back(str('X', std::string(shaft, '['), '<'));
        columns_.push_back(str('X', std::string(shaft, ']'), '>'));
        break;
      }
      case Obstacle::kStairs:
        add_stairs(0);
        break;
      case Obstacle::kSplitStairs:
        add_stairs(2);
        break;
      case Obstacle::kEnemies:
        repeat(4, "X");  // room for them to come forward
        repeat(draw(difficulty_.enemies), "XE");
        break;
      case Obstacle::kBlocks:
        repeat(random_.between(2, 5), "X---S");
        break;
    }
  }

  /// Steps up to a landing, then a pit of the given width, then steps down or a sheer drop.
  void add_stairs(int pit) {
    const int height = draw(difficulty_.stairs);
    for (int step = 1; step <= height; ++step) {
      repeat(step == height ? 2 : 1, std::string(1 + step, 'X'));
    }
    repeat(pit, "");
    if (pit > 0 || random_.between(0, 1) == 1) {
      for (int step = pit > 0 ? height : height - 1; step >= 1; --step) {
        repeat(1, std::string(1 + step, 'X'));
      }
    }
  }

  Random random_;
  Difficulty difficulty_;
  std::vector<Obstacle> deck_;
  std::vector<std::string> columns_;
};

bool has_every_obstacle(const Level& level) {
  bool pit = false;
  bool pipe = false;
  bool stairs = false;
  for (int column = 0; column < level.columns(); ++column) {
    pit |= !level.solid(column, 0);
    pipe |= level.pipe(column, 1);
    stairs |= level.solid(column, 1) && !level.pipe(column, 1);
  }
  return pit && pipe && stairs && !level.enemies().empty();
}

bool one_move_wins(const Level& level) {
  return std::ranges::any_of(kMoves, [&](Buttons buttons) {
    World world = start_world(level);
    while (buttons.direction > 0 && world.outcome == Outcome::kPlaying) {
      play_turn(level, world, buttons);
    }
    return world.outcome == Outcome::kFlag;
  });
}

}  // namespace

Level generate_level(uint64_t seed, const LevelOptions& options) {
  require(options.length >= kShortest && options.length <= kLongest, "a level's length is from ",
          kShortest, " to ", kLongest, " columns, not ", options.length);
  require(options.difficulty >= 1 && options.difficulty <= kCourses,
          "a level's difficulty is from 1 to ", kCourses, ", not ", options.difficulty);

  const bool course = options.difficulty == kCourses;
  for (Random seeds(seed);;) {
    const std::string text =
        course ? lay_out_course(seeds.bits(), options.length)
               : Draft(seeds.bits(), kDifficulties[options.difficulty - 1]).lay_out(options.length);
    if ((named_seed(0, text) % kHeldOutOneIn == 0) != options.held_out) {
      continue;
    }
    Level level = Level::parse(text);
    if ((course || has_every_obstacle(level)) && !one_move_wins(level) && solve(level)) {
      return level;
    }
  }
}

}  // namespace nybble::platformer
