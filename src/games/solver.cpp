// Weighted A* over whole turns. Worlds that look alike are expanded once, which keeps the search
// small at the price of completeness: a level that needs a pixel-exact jump may be given up on.

#include "games/solver.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <queue>
#include <unordered_set>
#include <utility>

#include "core/random.h"

namespace nybble::platformer {
namespace {

// Costs are in frames.
constexpr int kJumpCost = 14;   // so that a jump in a demonstration has a reason
constexpr int kDawdleCost = 8;  // and so that letting go of right has one
constexpr int kWhim = 12;       // the most that chance adds to a turn
constexpr int kGreed = 2;       // the weight on the time still to go
constexpr size_t kMostNodes = 2'000'000;
constexpr size_t kMostEnemies = 10'000'000;  // in all worlds tried, since each has its own copies

struct Node {
  World world;
  size_t parent = 0;
  Buttons buttons;
  int cost = 0;
};

/// Equal for worlds that differ by less than a few pixels near the player.
uint64_t likeness(const World& world) {
  const Body& player = world.player;
  uint64_t key = player.grounded ? 1 : 0;
  const auto add = [&](int value) { key = random_bits(key, static_cast<uint64_t>(value)); };
  add(player.x / (4 * kPixel));
  add(player.y / (4 * kPixel));
  add(player.vx / (kPixel / 2));
  add(player.vy / kPixel);
  for (const Body& enemy : world.enemies) {
    if (std::abs(enemy.x - player.x) < 4 * kTile) {
      add(tile_of(enemy.x));
      break;
    }
  }
  return key;
}

std::vector<Buttons> path_to(const std::vector<Node>& nodes, size_t index) {
  std::vector<Buttons> path;
  for (; index != 0; index = nodes[index].parent) {
    path.push_back(nodes[index].buttons);
  }
  std::ranges::reverse(path);
  return path;
}

}  // namespace

std::optional<std::vector<Buttons>> solve(const Level& level, uint64_t seed) {
  using Entry = std::pair<int, size_t>;  // estimated cost, node
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> open;
  std::vector<Node> nodes = {{.world = start_world(level)}};
  std::unordered_set<uint64_t> seen;
  Random random(seed);

  open.emplace(0, 0);
  for (size_t enemies = 0; !open.empty() && nodes.size() < kMostNodes && enemies < kMostEnemies;) {
    const size_t index = open.top().second;
    open.pop();
    if (nodes[index].world.outcome == Outcome::kFlag) {
      return path_to(nodes, index);
    }
    if (!seen.insert(likeness(nodes[index].world)).second) {
      continue;
    }
    const World from = std::move(nodes[index].world);
    for (const Buttons buttons : kMoves) {
      if (buttons.jump && !from.player.grounded && from.player.vy <= 0) {
        continue;  // jump does nothing in a fall
      }
      World world = from;
      enemies += world.enemies.size();
      play_turn(level, world, buttons);
      const bool alive = world.outcome == Outcome::kPlaying && !seen.contains(likeness(world));
      if (!alive && world.outcome != Outcome::kFlag) {
        continue;
      }
      const int cost = nodes[index].cost + (world.frame - from.frame) + random.between(0, kWhim) +
                       (buttons.jump && from.player.grounded ? kJumpCost : 0) +
                       (buttons.direction > 0 ? 0 : kDawdleCost);
      const int to_go = std::max(goal_x(level) - world.player.x, 0) / kRunSpeed;
      open.emplace(cost + kGreed * to_go, nodes.size());
      nodes.push_back({std::move(world), index, buttons, cost});
    }
  }
  return std::nullopt;
}

}  // namespace nybble::platformer
