#include "games/game.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/error.h"
#include "games/observation.h"
#include "games/reply.h"

namespace nybble::platformer {

Game::Game(Level level, int history)
    : level_(std::move(level)), history_(history), world_(start_world(level_)) {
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
  invalid_replies_ += buttons ? 0 : 1;
  moves_.push_back(buttons.value_or(Buttons{}));
  play_turn(level_, world_, moves_.back());
  observations_.push_back(describe(level_, world_));
}

double Game::progress() const {
  const int start = start_world(level_).player.x;
  return std::min(static_cast<double>(world_.furthest - start) / (goal_x(level_) - start), 1.0);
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
