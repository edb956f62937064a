#include "games/mario_ram.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace nybble::nes {
namespace {

using platformer::Body;
using platformer::kPixel;
using platformer::Outcome;

// Tables with an entry for the player, and then one for each enemy slot.
constexpr int kSlots = 5;
constexpr int kState = 0x1D;
constexpr int kSpeedX = 0x57;  // sixteenths of a pixel a frame
constexpr int kPage = 0x6D;
constexpr int kX = 0x86;
constexpr int kSpeedY = 0x9F;   // pixels a frame, downwards
constexpr int kScreenY = 0xB5;  // 1 is the visible screen
constexpr int kY = 0xCE;        // of the sprite's top, downwards

constexpr int kRoutine = 0x0E;
constexpr int kEnemyActive = 0x0F;
constexpr int kEnemyType = 0x16;
constexpr int kTiles = 0x500;  // two alternating pages of 13 rows by 16 columns
constexpr int kCameraPage = 0x71A;
constexpr int kCameraX = 0x71C;
constexpr int kMode = 0x770;
constexpr int kModeTask = 0x772;

// Values.
constexpr int kPlayMode = 1;
constexpr int kPlayTask = 3;
constexpr int kDeadRoutine = 0x06;
constexpr int kControlRoutine = 0x08;
constexpr int kDyingRoutine = 0x0B;
constexpr int kClimbingState = 3;
constexpr int kFlattenedState = 4;
constexpr unsigned kDefeatedBit = 0x20;
constexpr int kLastHarmfulType = 0x15;  // then come lifts, power-ups and flags
constexpr int kCastleFlagType = 0x31;
// Air, the pole, a vine, hidden blocks and coins.
constexpr std::array<uint8_t, 8> kOpenTiles = {0x00, 0x24, 0x25, 0x26, 0x5F, 0x60, 0xC2, 0xC3};
constexpr int kFirstPipeTile = 0x10;
constexpr std::string_view kPipeTiles = "<><>[]";

// Sizes. The platformer's height 0 is the upper of the two rows of ground.
constexpr int kPageRows = 13;
constexpr int kGroundRow = 11;
constexpr int kGroundBottom = 224;  // on the screen
constexpr int kPlayerSprite = 32;   // from a sprite's top to its feet
constexpr int kEnemySprite = 24;
constexpr int kSpriteMargin = 2;    // on each side of a body
constexpr int kLoadedColumns = 20;  // from the screen's left edge

constexpr int kMapRows = 14;
constexpr int kMapColumns = 212;
constexpr platformer::Cell kStartCell = {2, 1};
constexpr platformer::Cell kFlagCell = {198, 2};

int signed_byte(uint8_t byte) {
  return byte < 128 ? byte : byte - 256;
}

Body read_body(const Ram& ram, int entry, int sprite_height) {
  const int top = 256 * (signed_byte(ram[kScreenY + entry]) - 1) + ram[kY + entry];
  return {.x = (256 * ram[kPage + entry] + ram[kX + entry] + kSpriteMargin) * kPixel,
          .y = (kGroundBottom - top - sprite_height) * kPixel,
          .vx = signed_byte(ram[kSpeedX + entry]) * kPixel / 16,
          .vy = -signed_byte(ram[kSpeedY + entry]) * kPixel,
          .grounded = ram[kState + entry] == 0};
}

char tile_text(int tile) {
  if (std::ranges::find(kOpenTiles, tile) != kOpenTiles.end()) {
    return '-';
  }
  const int pipe = tile - kFirstPipeTile;
  return pipe >= 0 && pipe < std::ssize(kPipeTiles) ? kPipeTiles[pipe] : 'X';
}

}  // namespace

bool on_title_screen(const Ram& ram) {
  return ram[kMode] != kPlayMode;
}

bool player_has_control(const Ram& ram) {
  // The routine alone would mislead: the title screen's demonstration sets it too.
  return ram[kMode] == kPlayMode && ram[kModeTask] == kPlayTask && ram[kRoutine] == kControlRoutine;
}

Body read_player(const Ram& ram) {
  return read_body(ram, 0, kPlayerSprite);
}

std::vector<Body> read_enemies(const Ram& ram) {
  std::vector<Body> enemies;
  for (int slot = 0; slot < kSlots; ++slot) {
    const unsigned state = ram[kState + 1 + slot];
    const bool beaten = state == kFlattenedState || (state & kDefeatedBit) != 0;
    if (ram[kEnemyActive + slot] != 0 && ram[kEnemyType + slot] <= kLastHarmfulType && !beaten) {
      enemies.push_back(read_body(ram, 1 + slot, kEnemySprite));
    }
  }
  return enemies;
}

Outcome read_outcome(const Ram& ram) {
  for (int slot = 0; slot < kSlots; ++slot) {
    // A vine is climbed too, but with no castle near.
    if (ram[kState] == kClimbingState && ram[kEnemyType + slot] == kCastleFlagType) {
      return Outcome::kFlag;
    }
  }
  if (signed_byte(ram[kScreenY]) > 1) {
    return Outcome::kPit;
  }
  const bool dead = ram[kRoutine] == kDyingRoutine || ram[kRoutine] == kDeadRoutine;
  return dead ? Outcome::kEnemy : Outcome::kPlaying;
}

Map::Map() : rows_(kMapRows, std::string(kMapColumns, '-')) {
  rows_[0].assign(kMapColumns, 'X');
}

void Map::update(const Ram& ram) {
  const int left = (256 * ram[kCameraPage] + ram[kCameraX]) / 16;
  for (int column = left; column < std::min(left + kLoadedColumns, kMapColumns); ++column) {
    const int top = kTiles + column / 16 % 2 * 16 * kPageRows + column % 16;
    for (int row = 0; row <= kGroundRow; ++row) {
      rows_[kGroundRow - row][column] = tile_text(ram[top + 16 * row]);
    }
  }
}

platformer::Level Map::level() const {
  std::vector<std::string> rows = rows_;
  rows[kStartCell.height][kStartCell.column] = 'P';
  rows[kFlagCell.height][kFlagCell.column] = 'F';
  std::string text;
  for (int height = kMapRows - 1; height >= 0; --height) {
    text += rows[height] + '\n';
  }
  return platformer::Level::parse(text);
}

}  // namespace nybble::nes
