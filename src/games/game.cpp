#include "games/game.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/error.h"
#include "games/observation.h"
#include "games/reply.h"

namespace nybble::platformer {

Game::Game(Level level, World world, int history)
    : level_(std::move(level)),
      history_(history),
      world_(std::move(world)),
      start_x_(world_.player.x) {
  require(history >= 0, "the history is a number of turns, and cannot be ", history);
  observations_.push_back(describe(level_, world_));
}

std::vector<Message> Game::prompt() const {
  std::vector<Message> messages = {{"system", std::string(rules())}};
  const size_t turns = moves_.size();
  for (size_t turn = turns - std::min<size_t>(turns, history_); turn < turns; ++turn) {
    messages.push_back({"user", observations_[turn]});
    messages.push_back({"assistant", spell(moves_[turn])});
  }
  messages.push_back({"user", observation()});
  return messages;
}

void Game::step(std::string_view reply) {
  require(!over(), "the game is over; start another");
  const std::optional<Buttons> buttons = parse_reply(reply);
  const Buttons move = buttons.value_or(Buttons{});
  play(move, level_, world_);
  invalid_replies_ += buttons ? 0 : 1;
  moves_.push_back(move);
  observations_.push_back(describe(level_, world_));
}

void Game::play(Buttons buttons, Level& level, World& world) {
  play_turn(level, world, buttons);
}

double Game::progress() const {
  const double covered = world_.furthest - start_x_;
  return std::min(covered / (goal_x(level_) - start_x_), 1.0);
}

double Game::reward() const {
  if (world_.outcome != Outcome::kFlag) {
    return progress() - kTimePenalty;
  }
  const int seconds = world_.frame / kFramesPerSecond;
  return progress() - kTimePenalty * seconds / clock_seconds(level_) + kFlagBonus;
}

std::vector<Frame> Game::replay() const {
  World world = start_world(level_);
  std::vector<Frame> frames = {{0, world}};
  for (int turn = 0; turn < std::ssize(moves_); ++turn) {
    play_turn(level_, world, moves_[turn],
              [&](const World& now) { frames.push_back({turn, now}); });
  }
  return frames;
}

std::string_view name_of(Outcome outcome) {
  constexpr std::array<std::string_view, 5> kNames = {"playing", "flag", "pit", "enemy", "clock"};
  return kNames.at(static_cast<size_t>(outcome));
}

}  // namespace nybble::platformer
