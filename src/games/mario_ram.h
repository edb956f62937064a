#pragma once

#include <string>
#include <vector>

#include "games/console.h"
#include "games/level.h"
#include "games/world.h"

/// The RAM of Super Mario Bros., read in the platformer's terms and units.
namespace nybble::nes {

bool on_title_screen(const Ram& ram);
bool player_has_control(const Ram& ram);

platformer::Body read_player(const Ram& ram);

/// Those that can still do harm.
std::vector<platformer::Body> read_enemies(const Ram& ram);

/// Never kClock: the platformer's clock runs out before the game's.
platformer::Outcome read_outcome(const Ram& ram);

/// World 1-1 as far as it has been seen. RAM holds only the columns around the screen.
class Map {
 public:
  Map();

  void update(const Ram& ram);

  /// What has not been seen is flat ground.
  platformer::Level level() const;

 private:
  std::vector<std::string> rows_;  ///< by height
};

}  // namespace nybble::nes
