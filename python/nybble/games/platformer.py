"""The platformer as a task: its levels, the solver's demonstrations, and evaluation."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from nybble._core import Error, Level, PlatformerGame
from nybble.durable import write_text
from nybble.files import StrPath, at_home
from nybble.model import Model
from nybble.options import AT_ONCE, Options, option, require_number, warn_of_idle
from nybble.play.episodes import Rollout, Task
from nybble.play.rollout import mean_metrics, play
from nybble.seeds import derive_seed, evaluation_seeds, training_seeds

_OPENING_BYTES = 100  # of a file of demonstrations, which reach into the rules


@dataclass(frozen=True, kw_only=True)
class TurnOptions(Options):
    history: int = option(0, "Earlier turns that a prompt repeats.", least=0)
    reply_tokens: int = option(24, "The most tokens in one reply.", least=1)


@dataclass(frozen=True, kw_only=True)
class Platformer(TurnOptions):
    level: StrPath | None = option(None, "A VGLC-format level file, in place of generated levels.")
    length: int = option(80, "Of generated levels, in columns.", least=0)
    difficulty: int = option(2, "Of generated levels.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level is not None:
            warn_of_idle(self, "--level is given", "length", "difficulty")
        self.game(0)  # A bad level is reported now, before any model is loaded.

    def game(self, seed: int) -> PlatformerGame:
        level = self._file or _generated(seed, self.length, self.difficulty)
        return PlatformerGame(level, self.history)

    @cached_property
    def _file(self) -> Level | None:
        return None if self.level is None else Level.read(at_home(self.level))


@lru_cache(maxsize=1)  # A group's samples ask for the same level one after another.
def _generated(seed: int, length: int, difficulty: int) -> Level:
    """Evaluation seeds are odd, and draw on levels that no training seed can give."""
    return Level.generate(
        seed % 2**64, length=length, difficulty=difficulty, held_out=seed % 2 == 1
    )


def demonstrate(
    task: Platformer, out: StrPath, *, episodes: int = 100, seed: int = 0
) -> dict[str, int]:
    """Writes the solver's play as chat JSONL, a row a turn, and returns the counts."""
    require_number("episodes", episodes, least=1, below=AT_ONCE)
    file = at_home(out)
    if file.is_file():
        opening = json.dumps({"messages": task.game(0).messages()}).encode()[:_OPENING_BYTES]
        with file.open("rb") as old:
            if not opening.startswith(old.read(_OPENING_BYTES)):
                raise Error(f"{out} holds something other than demonstrations; change --out")
    seeds = training_seeds(episodes, derive_seed("demonstrate", seed))
    rows = [row for game_seed in seeds for row in _solver_turns(task, game_seed)]
    file.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if file.exists() and not file.is_file():  # such as a pipe
        file.write_text(text)
    else:
        write_text(file.resolve(), text)
    return {"episodes": episodes, "rows": len(rows)}


def _solver_turns(task: Platformer, seed: int) -> Iterator[dict[str, Any]]:
    game = task.game(seed)
    replies = game.level.solve(seed) or game.level.solve()  # Generated levels yield to the latter.
    if replies is None:
        raise Error(
            f"{task.level}: the solver found no way to the flag. A jump clears 5 tiles up and "
            "about 8 across, and there are no springs or lifts; P and F move the start and flag"
        )
    for reply in replies:
        yield {"messages": [*game.messages(), {"role": "assistant", "content": reply}]}
        game.step(reply)


def evaluate(
    model: Model,
    task: Task[PlatformerGame] | None = None,
    *,
    episodes: int = 200,
    seed: int = 0,
    temperature: float = 1.0,
    thinking_tokens: int = 0,
    keep: list[Rollout[PlatformerGame]] | None = None,
) -> dict[str, Any]:
    """Plays held-out levels, or the task's level file, and returns the flag rate and the like.

    The finished games are appended to `keep`.
    """
    require_number("episodes", episodes, least=1, below=AT_ONCE)
    require_number("temperature", temperature, least=0)
    rollouts = play(
        model,
        task or Platformer(),
        evaluation_seeds(episodes, seed),
        temperature=temperature,
        thinking_tokens=thinking_tokens,
        seed=derive_seed("evaluate", seed),
    )
    if keep is not None:
        keep += rollouts
    means = mean_metrics(rollouts)
    return means | {
        "invalid_rate": means["invalid_actions"] / means["turns"],
        "episodes": episodes,
        "outcomes": dict(Counter(rollout.game.outcome for rollout in rollouts)),
    }
