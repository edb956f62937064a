import os
import signal
from dataclasses import dataclass
from itertools import chain, count, repeat

import pytest
from cartridge import write_rom
from tiny import run_cli

import nybble
from nybble import Error, _core
from nybble.games import nes
from nybble.games.nes import Nes

try:
    CORE = nes.find_core()
except Error as error:
    pytest.skip(str(error), allow_module_level=True)

RUN, LEAP = "right run", "right run jump"


@pytest.fixture(scope="module")
def rom(tmp_path_factory):
    return write_rom(tmp_path_factory.mktemp("nes") / "tiny game.nes")


@pytest.fixture(scope="module")
def task(rom):
    return Nes(rom=rom)


def finish(game, *replies):
    """Repeats the last reply to the end, and returns the reward."""
    rewards = map(game.step, chain(replies, repeat(replies[-1])))
    return next(reward for reward in rewards if reward is not None)


def test_the_game_speaks_as_the_platformer_does(task):
    game = task.game(0)
    twin = _core.PlatformerGame(
        _core.Level.parse(f"---P---E{'-' * 20}F\n{'X' * 10}--{'X' * 17}\n"),
    )
    assert game.messages() == twin.messages()
    for reply in ("left", "right", "mumble", RUN, RUN, LEAP):
        game.step(reply)
    assert game.observations == [
        "Still. On the ground. Pit in 6, 2 wide. Enemy in 3, coming.",
        "Walking left. On the ground. Pit in 7, 2 wide. Enemy in 4, coming.",
        "Walking right. On the ground. Pit in 6, 2 wide. Enemy in 3, coming.",
        "Still. On the ground. Pit in 6, 2 wide. Enemy in 3, coming.",
        "Running right. On the ground. Pit in 4, 2 wide. Enemy in 1, coming.",
        "Running right. On the ground. Pit in 2, 2 wide. Pipe in 9, 2 high. Enemy in 0, coming.",
        "Running right. Rising at height 1. Pit in 1, 2 wide. Pipe in 8, 2 high. "
        "Enemy 0 behind, leaving.",
    ]
    assert game.metrics()["invalid_actions"] == 1


def test_a_pit_pays_for_the_way_to_it(task):
    game = task.game(0)
    assert finish(game, RUN) == pytest.approx((160 - 40) / (3156 - 42) - 0.25)
    assert (game.outcome, game.process) == ("pit", 0)


def test_a_flag_in_the_middle_of_a_turn_ends_the_game_at_once(task):
    game = task.game(0)
    assert finish(game, RUN, RUN, RUN, LEAP, RUN) == pytest.approx(2 - 0.25 * 2 / 67)
    assert game.metrics() == {"flag_rate": 1, "progress": 1, "invalid_actions": 0}
    frames = game.replay()
    assert frames[-1][1] == 386
    assert sum(frame[0] == frames[-1][0] for frame in frames) < 15
    with pytest.raises(Error, match="game is over"):
        game.step(RUN)


def test_a_turn_ends_on_landing_and_a_held_jump_jumps_again(task):
    game = task.game(0)
    for _ in range(5):
        game.step("jump")
    footing = [seen.split(". ")[1].split()[0] for seen in game.observations]
    assert footing == ["On", "Rising", "Falling", "Falling", "On", "Rising"]
    assert len(game.replay()) == 1 + 48 + 15


def test_a_crash_and_a_hang_are_reported(rom):
    for sent, message in ((signal.SIGSEGV, "crashed with signal 11"), (signal.SIGSTOP, "hung")):
        game = _core.MarioGame(nes._HOST, CORE, rom, timeout=2)
        process = game.process
        os.kill(process, sent)
        with pytest.raises(Error, match=message):
            game.step(RUN)
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)
        with pytest.raises(Error, match="console is off"):
            game.step(RUN)


def test_wrong_files_are_named(rom, tmp_path):
    text = tmp_path / "notes.txt"
    text.write_text("Not a program.\n" * 10)
    other = write_rom(tmp_path / "other.nes", "reset: jmp reset\nframe: rti")
    for files, message in (
        ({"rom": tmp_path / "none"}, "ROM .*none is not a file"),
        ({"rom": text}, "cannot load .*notes.txt"),
        ({"rom": other}, "other.nes does not seem to be Super Mario Bros"),
        ({"rom": rom, "core": tmp_path}, "core .* is not a file"),
        ({"rom": rom, "core": text}, "cannot load the core: .*notes.txt"),
        ({"rom": rom, "core": _core.__file__}, "cannot load the core|not a libretro core"),
    ):
        with pytest.raises(Error, match=message):
            Nes(**files)


@dataclass(frozen=True)
class Brief:
    """Games that run into the pit whatever is said. The first loses its core."""

    task: Nes
    made: count
    reply_tokens = 2
    blocking = True

    def game(self, seed):
        game = Falling(self.task.game(seed))
        if next(self.made) == 0:
            os.kill(game.game.process, signal.SIGSEGV)
        return game


class Falling:
    def __init__(self, game):
        self.game, self.close = game, game.close

    def messages(self):
        return self.game.messages()[1:]

    def step(self, reply):
        return self.game.step(RUN)


def test_a_run_outlives_a_crashed_core(load, task, tmp_path, caplog):
    options = nybble.RlOptions(steps=1, prompts=1, samples=3)
    (line,) = nybble.rl(load(), Brief(task, count()), tmp_path / "run", options)
    assert line["reward"] == pytest.approx((160 - 40) / (3156 - 42) - 0.25)
    assert "crashed with signal 11" in caplog.text


def test_the_commands_ask_for_the_rom(checkpoint, tmp_path):
    for arguments in (("eval", "--task"), ("rl", "--out", tmp_path / "run", "--env")):
        result = run_cli(arguments[0], checkpoint, *arguments[1:], "nes", "--core", CORE)
        assert result.returncode != 0
        assert "nes needs --rom" in result.stderr
