#include "games/mario_ram.h"

#include <gtest/gtest.h>

#include <string>

#include "games/observation.h"

namespace nybble::nes {
namespace {

using platformer::Outcome;

void put_tile(Ram& ram, int x, int y, int tile) {
  ram.at(0x500 + 208 * (x / 256 % 2) + 16 * ((y - 32) / 16) + x % 256 / 16) = tile;
}

void put_enemy(Ram& ram, int slot, int type, int x, int state = 0) {
  ram[0x0F + slot] = 1;
  ram[0x16 + slot] = type;
  ram[0x1E + slot] = state;
  ram[0x58 + slot] = 0xF8;
  ram[0x6E + slot] = x / 256;
  ram[0x87 + slot] = x % 256;
  ram[0xB6 + slot] = 1;
  ram[0xCF + slot] = 184;
}

/// A player who runs right on flat ground at x = 750, where the two pages of tiles meet.
Ram running() {
  Ram ram{};
  for (int x = 0; x < 512; x += 16) {
    put_tile(ram, x, 208, 0x54);
    put_tile(ram, x, 224, 0x54);
  }
  ram[0x0E] = 8;
  ram[0x57] = 0x28;
  ram[0x6D] = 2;
  ram[0x86] = 238;
  ram[0xB5] = 1;
  ram[0xCE] = 176;
  ram[0x71A] = 2;
  ram[0x71C] = 126;
  return ram;
}

std::string seen(const Ram& ram) {
  Map map;
  map.update(ram);
  return describe(map.level(), {.player = read_player(ram), .enemies = read_enemies(ram)});
}

TEST(MarioRam, IsDescribedInThePlatformersWords) {
  Ram ram = running();
  for (const int x : {800, 816, 832}) {
    put_tile(ram, x, 208, 0);
    put_tile(ram, x, 224, 0);
  }
  put_tile(ram, 912, 176, 0x12);
  put_tile(ram, 928, 176, 0x13);
  put_tile(ram, 912, 192, 0x14);
  put_tile(ram, 928, 192, 0x15);
  put_enemy(ram, 3, 6, 880);
  EXPECT_EQ(
      seen(ram),
      "Running right. On the ground. Pit in 2, 3 wide. Pipe in 9, 2 high. Enemy in 7, coming.");
}

TEST(MarioRam, CoinsHiddenBlocksPowerUpsAndBeatenEnemiesGoUnsaid) {
  Ram ram = running();
  put_tile(ram, 800, 192, 0xC2);
  put_tile(ram, 816, 144, 0x60);
  put_enemy(ram, 0, 0x2E, 800);
  put_enemy(ram, 1, 6, 816, 4);
  put_enemy(ram, 2, 0, 832, 0x22);
  put_enemy(ram, 3, 6, 848);
  ram[0x0F + 3] = 0;
  EXPECT_EQ(seen(ram), "Running right. On the ground. All clear.");
}

TEST(MarioRam, AJumpMayLeaveTheTopOfTheScreen) {
  Ram ram = running();
  ram[0x1D] = 1;
  ram[0x57] = 0xE8;
  ram[0x9F] = 0xFC;
  ram[0xB5] = 0;
  ram[0xCE] = 240;
  EXPECT_EQ(seen(ram), "Walking left. Rising at height 12. All clear.");
  EXPECT_EQ(read_outcome(ram), Outcome::kPlaying);
}

TEST(MarioRam, TellsTheEndingsApart) {
  const auto outcome_with = [](Ram ram, int address, int value) {
    ram[address] = value;
    return read_outcome(ram);
  };
  Ram ram = running();
  EXPECT_EQ(outcome_with(ram, 0xB5, 2), Outcome::kPit);
  EXPECT_EQ(outcome_with(ram, 0x0E, 0x0B), Outcome::kEnemy);
  EXPECT_EQ(outcome_with(ram, 0x1D, 3), Outcome::kPlaying);  // a vine
  put_enemy(ram, 4, 0x31, 900);
  EXPECT_EQ(read_outcome(ram), Outcome::kPlaying);
  EXPECT_EQ(outcome_with(ram, 0x1D, 3), Outcome::kFlag);
}

}  // namespace
}  // namespace nybble::nes
