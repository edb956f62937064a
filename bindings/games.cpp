#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "games/game.h"
#include "games/generator.h"
#include "games/mario.h"
#include "games/observation.h"
#include "games/reply.h"
#include "games/solver.h"

namespace nybble {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using namespace platformer;

template <typename Moves>
std::vector<std::string> spelled(const Moves& moves) {
  std::vector<std::string> replies;
  replies.reserve(moves.size());
  for (const Buttons buttons : moves) {
    replies.push_back(spell(buttons));
  }
  return replies;
}

std::optional<double> step(Game& game, std::string_view reply) {
  game.step(reply);
  return game.over() ? std::optional(game.reward()) : std::nullopt;
}

nb::list messages(const Game& game) {
  nb::list list;
  for (const Message& message : game.prompt()) {
    nb::dict entry;
    entry["role"] = message.role;
    entry["content"] = message.content;
    list.append(entry);
  }
  return list;
}

std::vector<std::vector<int>> replay(const Game& game) {
  std::vector<std::vector<int>> rows;
  for (const auto& [turn, world] : game.replay()) {
    rows.push_back({turn, world.player.x / kPixel, world.player.y / kPixel});
    for (const Body& enemy : world.enemies) {
      rows.back().insert(rows.back().end(), {enemy.x / kPixel, enemy.y / kPixel});
    }
  }
  return rows;
}

void bind_level(nb::module_& module) {
  nb::class_<Level>(module, "Level")
      .def_static("parse", &Level::parse, "text"_a, "name"_a = "level")
      .def_static("read", &Level::read, "file"_a)
      .def_static(
          "generate",
          [](uint64_t seed, int length, int difficulty, bool held_out) {
            return generate_level(seed, {length, difficulty, held_out});
          },
          "seed"_a, nb::kw_only(), "length"_a = LevelOptions{}.length,
          "difficulty"_a = LevelOptions{}.difficulty, "held_out"_a = false)
      .def_prop_ro("text", &Level::text)
      .def(
          "solve",
          [](const Level& level, uint64_t seed) -> std::optional<std::vector<std::string>> {
            const auto moves = solve(level, seed);
            return moves ? std::optional(spelled(*moves)) : std::nullopt;
          },
          "seed"_a = 0, ReleasesGil());
}

void bind_game(nb::module_& module) {
  nb::class_<Game>(module, "PlatformerGame")
      .def(nb::init<Level, int>(), "level"_a, "history"_a = 0)
      .def_static("rules", &rules)
      .def_static("all_moves", [] { return spelled(kMoves); })
      .def("messages", &messages)
      .def("step", &step, "reply"_a)
      .def("metrics",
           [](const Game& game) {
             nb::dict metrics;
             metrics["flag_rate"] = game.world().outcome == Outcome::kFlag ? 1.0 : 0.0;
             metrics["progress"] = game.progress();
             metrics["invalid_actions"] = game.invalid_replies();
             return metrics;
           })
      .def("replay", &replay)
      .def_prop_ro("level", &Game::level, nb::rv_policy::copy)
      .def_prop_ro("observations", &Game::observations)
      .def_prop_ro("moves", [](const Game& game) { return spelled(game.moves()); })
      .def_prop_ro("outcome", [](const Game& game) { return name_of(game.world().outcome); });
}

void bind_mario(nb::module_& module) {
  using nes::MarioGame;
  using Path = std::filesystem::path;
  nb::class_<MarioGame, Game>(module, "MarioGame")
      .def(
          "__init__",
          [](MarioGame* game, const Path& host, const Path& core, const Path& rom, int history,
             int timeout) {
            const nb::gil_scoped_release release;
            new (game) MarioGame({host, core, rom, timeout}, history);
          },
          "host"_a, "core"_a, "rom"_a, "history"_a = 0,
          "timeout"_a = nes::ConsoleOptions{}.timeout_seconds)
      .def("step", &step, "reply"_a, ReleasesGil())
      .def("close", [](MarioGame& game) { game.console().switch_off(); })
      .def_prop_ro("process", [](MarioGame& game) { return game.console().process(); });
}

}  // namespace

void bind_games(nb::module_& module) {
  bind_level(module);
  bind_game(module);
  bind_mario(module);
}

}  // namespace nybble
