#include "games/mario.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace nybble::nes {
namespace {

using platformer::Buttons;
using platformer::kFramesPerSecond;
using platformer::Level;
using platformer::Outcome;
using platformer::World;

constexpr int kStartingSeconds = 15;

std::unique_ptr<Console> start(const ConsoleOptions& options) {
  auto console = std::make_unique<Console>(options);
  for (int frame = 0; !player_has_control(console->ram()); ++frame) {
    require(frame < kStartingSeconds * kFramesPerSecond, options.rom.string(),
            " does not seem to be Super Mario Bros.: no level began in its first ",
            kStartingSeconds, " seconds");
    // Once a game has begun, Start would pause it.
    console->run_frame(on_title_screen(console->ram()) && frame % 4 < 2 ? kStart : 0);
  }
  return console;
}

Level first_screen(const Ram& ram) {
  Map map;
  map.update(ram);
  return map.level();
}

World first_world(const Ram& ram) {
  const platformer::Body player = read_player(ram);
  return {.player = player, .enemies = read_enemies(ram), .furthest = player.x};
}

Pad pad_of(Buttons buttons) {
  return (buttons.direction < 0 ? kLeft : 0) | (buttons.direction > 0 ? kRight : 0) |
         (buttons.run ? kB : 0) | (buttons.jump ? kA : 0);
}

void follow_frame(const Ram& ram, const Level& level, World& world) {
  world.player = read_player(ram);
  world.enemies = read_enemies(ram);
  world.outcome = read_outcome(ram);
  world.furthest = std::max(world.furthest, world.player.x);
  ++world.frame;
  if (world.outcome == Outcome::kFlag) {
    world.furthest = std::max(world.furthest, goal_x(level));
  } else if (world.outcome == Outcome::kPlaying &&
             world.frame >= clock_seconds(level) * kFramesPerSecond) {
    world.outcome = Outcome::kClock;
  }
}

}  // namespace

MarioGame::MarioGame(const ConsoleOptions& options, int history)
    : MarioGame(start(options), history) {}

MarioGame::MarioGame(std::unique_ptr<Console> console, int history)
    : Game(first_screen(console->ram()), first_world(console->ram()), history),
      console_(std::move(console)),
      frames_({{0, world()}}) {
  map_.update(console_->ram());
}

void MarioGame::play(Buttons buttons, Level& level, World& world) {
  const int turn = static_cast<int>(moves().size());
  // The game jumps only when A goes down, so a held A is let go for a frame.
  const bool press_again = buttons.jump && world.player.grounded && (held_ & kA) != 0;
  for (int frame = 0; frame < platformer::kFramesPerTurn; ++frame) {
    const bool airborne = !world.player.grounded;
    held_ = press_again && frame == 0 ? pad_of(buttons) & ~kA : pad_of(buttons);
    console_->run_frame(held_);
    follow_frame(console_->ram(), level, world);
    frames_.push_back({turn, world});
    if (world.outcome != Outcome::kPlaying || (airborne && world.player.grounded)) {
      break;
    }
  }
  map_.update(console_->ram());
  level = map_.level();
  if (world.outcome != Outcome::kPlaying) {
    console_->switch_off();
  }
}

}  // namespace nybble::nes
