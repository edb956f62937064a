#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "games/level.h"

/// The platformer's physics. All of it is integer arithmetic, so a run is the same everywhere.
namespace nybble::platformer {

constexpr int kPixel = 256;  ///< the unit of length is 1/256 of a pixel; speeds are per frame
constexpr int kTile = 16 * kPixel;
constexpr int kBodyWidth = 12 * kPixel;  ///< of the player and of an enemy
constexpr int kBodyHeight = 14 * kPixel;
constexpr int kWalkSpeed = 384;
constexpr int kRunSpeed = 640;
constexpr int kFramesPerSecond = 60;
constexpr int kFramesPerTurn = 15;

/// The column or height of the tile that holds a coordinate.
constexpr int tile_of(int coordinate) {
  static_assert(kTile == 1 << 12);
  return coordinate >> 12;
}

struct Buttons {
  int direction = 0;  ///< -1 left, 1 right
  bool run = false;
  bool jump = false;

  bool operator==(const Buttons&) const = default;
};

/// Every combination with an effect of its own: run does nothing without a direction.
constexpr std::array<Buttons, 10> kMoves = {{
    {.direction = 1, .run = true},
    {.direction = 1},
    {.direction = 1, .run = true, .jump = true},
    {.direction = 1, .jump = true},
    {},
    {.jump = true},
    {.direction = -1},
    {.direction = -1, .run = true},
    {.direction = -1, .jump = true},
    {.direction = -1, .run = true, .jump = true},
}};

struct Body {
  int x = 0;  ///< of the left edge
  int y = 0;  ///< of the feet; up is positive
  int vx = 0;
  int vy = 0;
  bool grounded = false;

  bool operator==(const Body&) const = default;
};

enum class Outcome : uint8_t { kPlaying, kFlag, kPit, kEnemy, kClock };

/// Everything that changes during a run. A copy is a snapshot.
struct World {
  Body player;
  std::vector<Body> enemies;  ///< those awake and alive
  size_t woken = 0;           ///< how many of the level's enemies have woken
  int furthest = 0;           ///< the player's greatest x
  int frame = 0;
  Outcome outcome = Outcome::kPlaying;

  bool operator==(const World&) const = default;
};

World start_world(const Level& level);

/// The time allowed: about twice what walking to the flag would take.
int clock_seconds(const Level& level);

/// The player's x on touching the flag.
int goal_x(const Level& level);

/// Holds the buttons for kFramesPerTurn frames, or until the player lands or the run ends. A jump
/// starts only on a turn's first frame. `on_frame` sees the world after each frame.
void play_turn(const Level& level, World& world, Buttons buttons,
               const std::function<void(const World&)>& on_frame = {});

}  // namespace nybble::platformer
