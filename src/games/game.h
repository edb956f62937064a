#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "games/level.h"
#include "games/world.h"

namespace nybble::platformer {

constexpr double kTimePenalty = 0.25;  ///< for using the whole clock
constexpr double kFlagBonus = 1;

struct Message {
  std::string role;  ///< system, user or assistant
  std::string content;
};

struct Frame {
  int turn = 0;
  World world;
};

/// One attempt at a level, played in words.
class Game {
 public:
  /// `history` is how many earlier turns a prompt repeats.
  explicit Game(const Level& level, int history = 0) : Game(level, start_world(level), history) {}
  virtual ~Game() = default;

  const Level& level() const { return level_; }
  const World& world() const { return world_; }
  bool over() const { return world_.outcome != Outcome::kPlaying; }

  /// The rules, the window of earlier turns (with the buttons as they were understood), and what
  /// the player sees now.
  std::vector<Message> prompt() const;
  const std::string& observation() const { return observations_.back(); }

  /// Plays one turn. A reply that cannot be understood is counted, and presses nothing.
  void step(std::string_view reply);

  /// What was seen before each move, and after the last.
  const std::vector<std::string>& observations() const { return observations_; }
  const std::vector<Buttons>& moves() const { return moves_; }
  int invalid_replies() const { return invalid_replies_; }

  /// The share of the way to the flag that the player has covered at best.
  double progress() const;

  /// Progress, less the time penalty for the whole seconds used, plus the flag bonus. Until the
  /// flag is reached the whole clock counts as used, so there is nothing to gain by dying early.
  double reward() const;

  /// The start and every frame since.
  virtual std::vector<Frame> replay() const;

 protected:
  Game(Level level, World world, int history);

 private:
  /// Moves the world on by a turn. A game that learns its level as it goes updates that too.
  virtual void play(Buttons buttons, Level& level, World& world);

  Level level_;
  int history_;
  World world_;
  int start_x_;
  std::vector<std::string> observations_;
  std::vector<Buttons> moves_;
  int invalid_replies_ = 0;
};

/// One of: playing, flag, pit, enemy, clock.
std::string_view name_of(Outcome outcome);

}  // namespace nybble::platformer
