#pragma once

#include <memory>
#include <vector>

#include "games/console.h"
#include "games/game.h"
#include "games/mario_ram.h"

namespace nybble::nes {

/// One life in world 1-1 of Super Mario Bros., with the platformer's words, clock and reward.
/// The console goes off when the game ends.
class MarioGame final : public platformer::Game {
 public:
  /// Switches on, presses Start, and waits until the player can move.
  explicit MarioGame(const ConsoleOptions& options, int history = 0);

  Console& console() { return *console_; }
  std::vector<platformer::Frame> replay() const override { return frames_; }

 private:
  MarioGame(std::unique_ptr<Console> console, int history);

  void play(platformer::Buttons buttons, platformer::Level& level,
            platformer::World& world) override;

  std::unique_ptr<Console> console_;
  Map map_;
  Pad held_ = 0;
  std::vector<platformer::Frame> frames_;
};

}  // namespace nybble::nes
