#include "games/world.h"

#include <algorithm>
#include <cstdlib>

namespace nybble::platformer {
namespace {

constexpr int kAcceleration = 18;
constexpr int kBraking = 32;  // against the direction of travel
constexpr int kFriction = 20;
constexpr int kStandingLaunch = 1136;  // just over four tiles, with jump held
constexpr int kRunningLaunch = 1248;   // just over five
constexpr int kBounce = 800;
constexpr int kHeldGravity = 36;  // while rising with jump held
constexpr int kGravity = 112;
constexpr int kFallSpeed = 1152;
constexpr int kEnemySpeed = 128;
constexpr int kWakingTiles = 11;  // enemies wait until the player is this near
constexpr int kLeftBehindTiles = 16;
constexpr int kHurtWidth = 10 * kPixel;  // bodies may graze each other
constexpr int kHurtHeight = 10 * kPixel;

// A step shorter than a body cannot pass through a tile or an enemy.
static_assert(kRunningLaunch < kHurtHeight && kFallSpeed < kHurtHeight && kRunSpeed < kHurtWidth);

Body body_at(const Level& level, Cell cell) {
  return {.x = cell.column * kTile + (kTile - kBodyWidth) / 2,
          .y = cell.height * kTile,
          .grounded = level.solid(cell.column, cell.height - 1)};
}

bool collides(const Level& level, const Body& body) {
  const int left = tile_of(body.x);
  const int right = tile_of(body.x + kBodyWidth - 1);
  const int bottom = tile_of(body.y);
  const int top = tile_of(body.y + kBodyHeight - 1);
  return level.solid(left, bottom) || level.solid(right, bottom) || level.solid(left, top) ||
         level.solid(right, top);
}

/// Moves a body by one frame, across and then up or down. A tile stops it.
void move(const Level& level, Body& body, int gravity) {
  body.x += body.vx;
  if (collides(level, body)) {
    body.x = body.vx > 0 ? tile_of(body.x + kBodyWidth - 1) * kTile - kBodyWidth
                         : (tile_of(body.x) + 1) * kTile;
    body.vx = 0;
  }
  body.vy = std::max(body.vy - gravity, -kFallSpeed);
  body.y += body.vy;
  body.grounded = false;
  if (collides(level, body)) {
    body.grounded = body.vy < 0;
    body.y = body.grounded ? (tile_of(body.y) + 1) * kTile
                           : tile_of(body.y + kBodyHeight - 1) * kTile - kBodyHeight;
    body.vy = 0;
  }
}

void steer(Body& player, Buttons buttons) {
  const int target = buttons.direction * (buttons.run ? kRunSpeed : kWalkSpeed);
  int rate = kAcceleration;
  if (buttons.direction == 0) {
    rate = player.grounded ? kFriction : 0;
  } else if (buttons.direction * player.vx < 0) {
    rate = kBraking;
  }
  player.vx += std::clamp(target - player.vx, -rate, rate);
}

void wake_enemies(const Level& level, World& world) {
  const std::vector<Cell>& cells = level.enemies();
  const int reach = tile_of(world.player.x) + kWakingTiles;
  for (; world.woken < cells.size() && cells[world.woken].column <= reach; ++world.woken) {
    world.enemies.push_back(body_at(level, cells[world.woken]));
    world.enemies.back().vx = -kEnemySpeed;
  }
}

/// Enemies walk off ledges and turn round at walls.
void move_enemies(const Level& level, World& world) {
  for (Body& enemy : world.enemies) {
    const int heading = enemy.vx;
    move(level, enemy, kGravity);
    if (enemy.vx == 0) {
      enemy.vx = -heading;
    }
  }
  std::erase_if(world.enemies, [&](const Body& enemy) {
    return enemy.y < -kTile || enemy.x < world.furthest - kLeftBehindTiles * kTile;
  });
}

/// A falling player flattens the enemies that it touches; any other touch ends the run.
void meet_enemies(World& world, bool falling) {
  Body& player = world.player;
  const auto touches = [&](const Body& enemy) {
    return std::abs(enemy.x - player.x) < kHurtWidth && std::abs(enemy.y - player.y) < kHurtHeight;
  };
  if (std::ranges::none_of(world.enemies, touches)) {
    return;
  }
  if (!falling) {
    world.outcome = Outcome::kEnemy;
    return;
  }
  std::erase_if(world.enemies, touches);
  player.vy = kBounce;
  player.grounded = false;
}

void play_frame(const Level& level, World& world, Buttons buttons) {
  Body& player = world.player;
  const int earlier_y = player.y;
  steer(player, buttons);
  move(level, player, buttons.jump && player.vy > 0 ? kHeldGravity : kGravity);
  world.furthest = std::max(world.furthest, player.x);
  ++world.frame;
  wake_enemies(level, world);
  move_enemies(level, world);

  // The flag counts at any height from its base up, so it cannot be jumped over.
  if (player.x >= goal_x(level) && player.y >= (level.flag().height - 1) * kTile) {
    world.outcome = Outcome::kFlag;
  } else if (player.y < -kTile) {
    world.outcome = Outcome::kPit;
  } else if (world.frame >= clock_seconds(level) * kFramesPerSecond) {
    world.outcome = Outcome::kClock;
  } else {
    meet_enemies(world, player.y < earlier_y);
  }
}

}  // namespace

World start_world(const Level& level) {
  World world;
  world.player = body_at(level, level.start());
  world.furthest = world.player.x;
  wake_enemies(level, world);
  return world;
}

int clock_seconds(const Level& level) {
  return 2 + (level.flag().column - level.start().column) / 3;
}

int goal_x(const Level& level) {
  return level.flag().column * kTile - kBodyWidth;
}

void play_turn(const Level& level, World& world, Buttons buttons,
               const std::function<void(const World&)>& on_frame) {
  Body& player = world.player;
  if (buttons.jump && player.grounded && world.outcome == Outcome::kPlaying) {
    player.vy =
        kStandingLaunch + (kRunningLaunch - kStandingLaunch) * std::abs(player.vx) / kRunSpeed;
    player.grounded = false;
  }
  for (int frame = 0; frame < kFramesPerTurn && world.outcome == Outcome::kPlaying; ++frame) {
    const bool airborne = !player.grounded;
    play_frame(level, world, buttons);
    if (on_frame) {
      on_frame(world);
    }
    if (airborne && player.grounded) {
      break;
    }
  }
}

}  // namespace nybble::platformer
