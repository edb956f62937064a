#include "games/observation.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

namespace nybble::platformer {
namespace {

constexpr int kSight = 9;        // the greatest distance reported, in tiles
constexpr int kSightBehind = 2;  // for enemies
constexpr int kReach = 5;        // the highest jump
constexpr int kHeadroom = 4;     // blocks up to this far above the floor spoil a jump

using std::to_string;

std::string offset(int rise) {
  if (rise == 0) {
    return "";
  }
  return ", " + to_string(std::abs(rise)) + (rise > 0 ? " higher" : " lower");
}

/// Where a walker at `height` would come to rest in a column: on top of what blocks its way, or
/// on the first tile below. Nothing over a pit.
std::optional<int> floor_from(const Level& level, int column, int height) {
  if (column >= level.columns()) {
    return height;
  }
  while (level.solid(column, height)) {
    ++height;
  }
  for (; height > 0; --height) {
    if (level.solid(column, height - 1)) {
      return height;
    }
  }
  return std::nullopt;
}

/// The same for a jumper, who can also reach a platform above a pit.
std::optional<int> landing_from(const Level& level, int column, int height) {
  std::optional<int> floor = floor_from(level, column, height);
  for (int rise = 1; !floor && rise < kReach; ++rise) {
    floor = floor_from(level, column, height + rise);
  }
  return floor;
}

/// Follows the floor to the right from the player, and names what changes.
class Survey {
 public:
  Survey(const Level& level, const Body& player)
      : level_(level), player_(player), column_(tile_of(player.x + kBodyWidth - 1)) {
    const int feet = std::max(tile_of(player.y), 0);
    below_ = floor_from(level, column_, feet);
    if (player.grounded && below_ != feet) {  // only the heels are on the ledge
      below_ = feet;
      --column_;
    }
    height_ = below_.value_or(feet);
  }

  /// The height of the floor under the player; nothing over a pit.
  std::optional<int> below() const { return below_; }

  /// Whole tiles of space between the player's front and a column.
  int distance(int column) const {
    return std::max(tile_of(column * kTile - player_.x - kBodyWidth), 0);
  }

  std::string terrain() {
    if (!below_) {
      const int far_side = cross_pit();
      text_ += " Land in " + to_string(distance(column_)) + offset(far_side) + ".";
    }
    note_ceiling();
    for (++column_; distance(column_) <= kSight && column_ < level_.flag().column; ++column_) {
      note_floor();
      note_ceiling();
    }
    if (distance(level_.flag().column) <= kSight) {
      text_ += " Flag in " + to_string(distance(level_.flag().column)) + ".";
    }
    return std::move(text_);
  }

 private:
  /// Advances to the far side, and returns how much higher it is.
  int cross_pit() {
    std::optional<int> landing;
    while (!landing) {
      landing = landing_from(level_, ++column_, height_);
    }
    return *landing - std::exchange(height_, *landing);
  }

  /// Advances over further single steps in the same direction.
  void follow_steps(int rise) {
    while (floor_from(level_, column_ + 1, height_) == height_ + rise) {
      ++column_;
      height_ += rise;
    }
  }

  void note_floor() {
    const int first = column_;
    const int before = height_;
    const auto note = [&](const char* thing, int size, const std::string& measure) {
      text_ += std::string(" ") + thing + " in " + to_string(distance(first)) + ", " +
               to_string(size) + " " + measure + ".";
    };

    const std::optional<int> floor = floor_from(level_, column_, height_);
    if (!floor) {
      const int far_side = cross_pit();
      note("Pit", column_ - first, "wide" + offset(far_side));
      return;
    }
    height_ = *floor;
    const int rise = height_ - before;
    if (rise > 0 && level_.pipe(column_, height_ - 1)) {
      note("Pipe", rise, "high");
      if (floor_from(level_, column_ + 2, height_) == before) {  // its far side goes unsaid
        ++column_;
        height_ = before;
      }
    } else if (rise == 1) {
      follow_steps(rise);
      note("Stairs", height_ - before, "high");
    } else if (rise > 1) {
      note("Wall", rise, "high");
    } else if (rise < 0) {
      follow_steps(-1);
      note("Drop", before - height_, "deep");
    }
  }

  /// Only the nearest ceiling is named.
  void note_ceiling() {
    if (ceiling_noted_ || distance(column_) > kSight || column_ >= level_.columns() ||
        level_.solid(column_, height_)) {
      return;
    }
    for (int room = 1; room <= kHeadroom; ++room) {
      if (level_.solid(column_, height_ + room)) {
        text_ += " Ceiling in " + to_string(distance(column_)) + ", " + to_string(room) + " up.";
        ceiling_noted_ = true;
        return;
      }
    }
  }

  const Level& level_;
  const Body& player_;
  int column_;
  int height_ = 0;
  std::optional<int> below_;
  bool ceiling_noted_ = false;
  std::string text_;
};

std::string pace(const Body& player) {
  const int speed = std::abs(player.vx);
  if (speed < kWalkSpeed / 3) {
    return "Still.";
  }
  return std::string(speed <= (kWalkSpeed + kRunSpeed) / 2 ? "Walking" : "Running") +
         (player.vx > 0 ? " right." : " left.");
}

std::string footing(const Body& player, std::optional<int> floor) {
  if (player.grounded) {
    return " On the ground.";
  }
  const std::string motion = player.vy > 0 ? " Rising" : " Falling";
  if (!floor) {
    return motion + " over a pit.";
  }
  return motion + " at height " + to_string(tile_of(player.y) - *floor) + ".";
}

std::string enemies(const World& world, int floor) {
  const Body& player = world.player;
  std::vector<Body> nearest = world.enemies;
  std::ranges::stable_sort(nearest, {}, [&](const Body& e) { return std::abs(e.x - player.x); });

  std::string text;
  for (const Body& enemy : nearest) {
    const bool ahead = enemy.x >= player.x;
    const int distance = std::max(tile_of(std::abs(enemy.x - player.x) - kBodyWidth), 0);
    if (distance > (ahead ? kSight : kSightBehind) || enemy.y < 0) {
      continue;
    }
    text +=
        ahead ? " Enemy in " + to_string(distance) : " Enemy " + to_string(distance) + " behind";
    text += offset(tile_of(enemy.y) - floor);
    text += ahead == (enemy.vx < 0) ? ", coming." : ", leaving.";
  }
  return text;
}

}  // namespace

std::string_view rules() {
  return "You are playing a side-scrolling platform game. Go right and reach the flag before the "
         "clock runs out; sooner is better. You lose if you fall into a pit or touch an enemy, "
         "unless you land on top of it. Jump over pits, enemies, pipes, walls and stairs.\n"
         "Each turn tells you how you are moving and what is in sight. Numbers count tiles: "
         "\"Pit in 2, 3 wide\" means that a pit starts two tiles ahead and is three across. You "
         "see 9 tiles ahead, and ground that goes unmentioned is flat.\n"
         "The buttons are left, right, run and jump. They stay down for a quarter of a second, or "
         "until you land. In that time you walk 1.5 tiles or run 2.5. A jump starts only on the "
         "ground. It carries you 4 tiles at a walk and 6 at a run, and 3 or 4 high; keep jump "
         "down while rising to go further and up to 5 high. You can steer in the air.\n"
         "Answer with nothing but the buttons to hold, such as \"right\", \"right run\" or "
         "\"right run jump\". Answer \"wait\" to hold none.";
}

std::string describe(const Level& level, const World& world) {
  const Body& player = world.player;
  Survey survey(level, player);
  const std::string sights =
      survey.terrain() + enemies(world, survey.below().value_or(tile_of(player.y)));
  return pace(player) + footing(player, survey.below()) + (sights.empty() ? " All clear." : sights);
}

}  // namespace nybble::platformer
