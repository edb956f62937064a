"""The environment protocol, and playing many games at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Generic, Protocol, SupportsFloat, TypeVar

from nybble import _core
from nybble._core import Error
from nybble.messages import Message
from nybble.model import Model
from nybble.seeds import derive_seed
from nybble.turns import THINKING_END


class Game(Protocol):
    """One episode. It must come to an end whatever the replies are."""

    def messages(self) -> Sequence[Message]:
        """The whole conversation that the model is to answer now."""

    def step(self, reply: str) -> float | None:
        """Takes the reply. Returns the episode's reward once it is over, and None until then."""

    def metrics(self) -> Mapping[str, float]:
        """Figures of a finished episode. A step's metrics hold their means."""


GameT_co = TypeVar("GameT_co", bound=Game, covariant=True)


class Task(Protocol[GameT_co]):
    @property
    def reply_tokens(self) -> int:
        """The most tokens that one reply may take."""

    def game(self, seed: int) -> GameT_co:
        """A new game. The same seed must give the same game."""


@dataclass
class Rollout(Generic[GameT_co]):
    game: GameT_co
    seed: int  # of its sampling
    episode: _core.Episode = field(default_factory=_core.Episode)  # the tokens as sampled
    reward: float = 0.0
    turns: int = 0


def play(
    model: Model,
    task: Task[GameT_co],
    seeds: Sequence[int],
    *,
    temperature: float = 1.0,
    thinking_tokens: int = 0,
    max_length: int | None = None,
    seed: int = 0,
) -> list[Rollout[GameT_co]]:
    """Plays a game for each of `seeds` to its end, with all live games' turns in one batch.

    Temperature 0 is greedy. Thinking is off unless `thinking_tokens` gives it a budget a turn.
    A turn, with its prompt, takes at most `max_length` tokens, or else the model's context.
    """
    rollouts = [
        Rollout(task.game(game_seed), derive_seed("play", seed, index))
        for index, game_seed in enumerate(seeds)
    ]
    context = model.core.max_positions
    limit = min(max_length or context, context)
    player = _Player(model, temperature, task.reply_tokens, thinking_tokens, limit)
    live = rollouts
    while live:
        replies = zip(live, player.reply(live), strict=True)
        live = []
        for rollout, reply in replies:
            rollout.turns += 1
            reward = rollout.game.step(reply)
            if reward is None:
                live.append(rollout)
            elif _is_finite(reward):
                rollout.reward = rollout.episode.reward = float(reward)
            else:
                raise Error(f"a game ended with the reward {reward!r}, after the reply {reply!r}")
    return rollouts


def mean_metrics(rollouts: Sequence[Rollout[Game]]) -> dict[str, float]:
    """The games' own figures, the reward and the number of turns, averaged over episodes."""
    rows = [{**r.game.metrics(), "reward": r.reward, "turns": r.turns} for r in rollouts]
    for row in rows:
        for name, value in row.items():
            if not _is_finite(value):
                raise Error(f"the game's metric {name!r} is {value!r}, not a finite number")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


def _is_finite(value: object) -> bool:
    return isinstance(value, SupportsFloat) and math.isfinite(value)


@dataclass
class _Player:
    model: Model
    temperature: float
    reply_tokens: int
    thinking_tokens: int
    max_length: int

    def reply(self, live: Sequence[Rollout[Game]]) -> list[str]:
        chat, thinking = self.model.chat, self.thinking_tokens > 0
        prompts = [chat.prompt(rollout.game.messages(), thinking=thinking) for rollout in live]
        if thinking:
            prompts = self._think(live, prompts)
        replies = self._sample(live, prompts, self.reply_tokens, self.model.stop_tokens)
        return [self.model.text_of(reply) for reply in replies]

    def _think(
        self, live: Sequence[Rollout[Game]], prompts: list[tuple[int, ...]]
    ) -> list[tuple[int, ...]]:
        """Each prompt with its thinking, closed for the model (and untrained) if it did not."""
        end = self.model.chat.token_id(THINKING_END)
        if end is None:
            raise Error(f"--thinking-tokens needs a model with a {THINKING_END} token")
        stops, reserve = [*self.model.stop_tokens, end], 1 + self.reply_tokens
        thoughts = self._sample(live, prompts, self.thinking_tokens, stops, reserve)
        return [
            (*prompt, *(thought.tokens[:-1] if thought.stopped else thought.tokens), end)
            for prompt, thought in zip(prompts, thoughts, strict=True)
        ]

    def _sample(
        self,
        live: Sequence[Rollout[Game]],
        prompts: list[tuple[int, ...]],
        max_tokens: int,
        stop_tokens: list[int],
        reserve: int = 0,
    ) -> list[_core.Completion]:
        """`reserve` tokens of the length limit are left for the rest of the turn."""
        limit = self.max_length - reserve
        if (longest := max(map(len, prompts))) >= limit:
            whole = self.max_length == self.model.core.max_positions
            cause = "the model's context" if whole else "--max-length"
            raise Error(
                f"a prompt of {longest} tokens leaves no room for a turn: "
                f"{cause} is {self.max_length}"
            )
        requests = [
            _core.Request(
                prompt,
                max_tokens=min(max_tokens, limit - len(prompt)),
                stop_tokens=stop_tokens,
                temperature=self.temperature,
                seed=derive_seed(rollout.seed, rollout.turns),
            )
            for rollout, prompt in zip(live, prompts, strict=True)
        ]
        completions = self.model.engine.generate(requests, adapter=self.model.adapter)
        for rollout, prompt, completion in zip(live, prompts, completions, strict=True):
            rollout.episode.add_turn(prompt, completion)
        return completions
