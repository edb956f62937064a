"""Playing many games at once."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from nybble._core import Error
from nybble.model import Model
from nybble.play.episodes import Dialogue, Game, GameT_co, Rollout, Task, is_finite
from nybble.play.player import Player, Sampler, Tokens
from nybble.play.workers import Call, Fault, Workers, attempt
from nybble.seeds import derive_seed
from nybble.text.messages import Message

_PATIENCE = 0.25  # of a batch's time: how long the next waits for games that are not yet ready


@dataclass(kw_only=True)
class Playing:
    """How users' code is run. With one, `play` records faults in place of raising them."""

    workers: int = 32
    timeout: float = 120.0
    step: int = 0  # steps finished, and in all
    steps: int = 0
    sampler: Sampler | None = None
    lag: int = 0  # steps that the sampler's adapter is behind
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def trainer_state(self) -> SimpleNamespace:
        return SimpleNamespace(global_step=self.step, max_steps=self.steps)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - began


def play(
    model: Model,
    task: Task[GameT_co],
    seeds: Sequence[int],
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    thinking_tokens: int = 0,
    max_length: int | None = None,
    seed: int = 0,
    playing: Playing | None = None,
) -> list[Rollout[GameT_co]]:
    """Plays a game for each of `seeds` to its end. The turns that are ready make one batch.

    Temperature 0 is greedy. Thinking is off unless `thinking_tokens` gives it a budget a turn.
    A turn, with its prompt, takes at most `max_length` tokens, or else the model's context.
    A draw depends on its episode and turn alone, so the batches' timing changes no result.
    """
    how = playing or Playing()
    context = model.core.max_positions
    limit = min(max_length or context, context)
    player = Player(
        model, temperature, top_p, task.reply_tokens, thinking_tokens, limit, how.sampler
    )
    rollouts: list[Rollout[GameT_co]] = [
        Rollout(derive_seed("play", seed, index), index / len(seeds), how.step - how.lag)
        for index in range(len(seeds))
    ]
    seats = [_Seat(task, game_seed) for game_seed in seeds]
    threads = how.workers if getattr(task, "blocking", False) else 0
    with closing(Workers(threads, how.timeout)) as workers:
        calls: dict[int, Call] = {index: seat.begin for index, seat in enumerate(seats)}
        patience = 0.05
        while calls or workers.pending:
            with how.timing("environment"):
                for index, call in calls.items():
                    workers.submit(index, call)
                results = workers.collect(patience)
            calls, prompts = {}, {}
            for index, result in results:
                following = _take(result, rollouts[index], seats[index], player)
                if callable(following):
                    calls[index] = following
                elif following is not None:
                    prompts[index] = following
            if prompts:
                before = how.seconds["rollout"]
                with how.timing("rollout"):
                    replies = player.reply([rollouts[i] for i in prompts], list(prompts.values()))
                patience = _PATIENCE * (how.seconds["rollout"] - before)
                for index, reply in zip(prompts, replies, strict=True):
                    rollouts[index].messages.append(reply)
                    calls[index] = partial(seats[index].step, reply)

    if judge := getattr(task, "judge", None):
        with how.timing("reward"):
            judge([rollout for rollout in rollouts if not rollout.fault], how)
    for rollout in rollouts:
        if rollout.fault and playing is None:
            raise Error(failure(rollout))
        rollout.episode.reward = rollout.reward
    return rollouts


def failure(rollout: Rollout[Game]) -> str:
    """A fault, with the end of its sample."""
    last = "".join(f"\n  {m['role']}: {m.get('content')!r:.300}" for m in rollout.messages[-2:])
    return rollout.fault + last


def mean_metrics(rollouts: Sequence[Rollout[Game]]) -> dict[str, float]:
    """The games' own figures, the reward and the number of turns, averaged over episodes."""
    rows = [{**r.metrics, "reward": r.reward, "turns": r.turns} for r in rollouts if not r.fault]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


@dataclass(frozen=True)
class _End:
    reward: float
    metrics: dict[str, float]


class _Seat:
    """One game's code. It touches no rollout, since a call that was given up may still return."""

    def __init__(self, task: Task[Game], seed: int) -> None:
        self._task, self._seed = task, seed
        self.game: Any = None

    def begin(self) -> object:
        self.game = self._task.game(self._seed)
        return self.advance(lambda: None)

    def step(self, reply: Message) -> object:
        if isinstance(self.game, Dialogue):
            return self.advance(partial(self.game.answer, reply))
        return self.advance(partial(self.game.step, reply["content"]))

    def advance(self, move: Call) -> object:
        """The messages to answer, an end or a fault. After either of those the game is closed."""
        result = attempt(lambda: self._outcome(move()))
        if not isinstance(result, list) and hasattr(self.game, "close"):
            self.game.close()
        return result

    def _outcome(self, reward: Any) -> object:  # noqa: ANN401
        if reward is None:
            return list(self.game.messages())
        if isinstance(reward, Fault):
            return reward
        if not is_finite(reward):
            raise Error(f"a game ended with the reward {reward!r}")
        metrics = dict(self.game.metrics()) if hasattr(self.game, "metrics") else {}
        for name, value in metrics.items():
            if not is_finite(value):
                raise Error(f"the game's metric {name!r} is {value!r}, not a finite number")
        return _End(float(reward), metrics)


def _take(
    result: list[Message] | _End | Fault, rollout: Rollout[Game], seat: _Seat, player: Player
) -> Tokens | Call | None:
    """Records what a game did. Returns its next prompt, or a call that ends it, or nothing."""
    if isinstance(result, Fault):
        rollout.fault = result.cause
        return None
    rollout.game = seat.game
    if isinstance(result, _End):
        rollout.reward, rollout.metrics = result.reward, result.metrics
        return None
    origin = seat.game.origin if isinstance(seat.game, Dialogue) else ""
    try:
        prompt = player.prompt(rollout, result)
    except Error as error:
        return partial(seat.advance, partial(Fault, f"{origin}{error}"))
    if not (lack := player.lack_of_room(prompt)):
        rollout.messages = result
        return prompt
    rollout.episode.truncated = True
    cuts = rollout.turns and isinstance(seat.game, Dialogue)
    return partial(seat.advance, seat.game.cut if cuts else partial(Fault, origin + lack))
