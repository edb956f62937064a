"""Environments with `reset` and `step`: a small class, or one of Gymnasium's."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Protocol

from nybble._core import Error
from nybble.play.episodes import is_finite
from nybble.play.workers import awaited
from nybble.tasks.rewards import Keywords
from nybble.text.messages import Message, clean_messages

Observation = str | Sequence[Message]


class Environment(Protocol):
    """One episode's world. Gymnasium's forms of both methods are accepted too."""

    def reset(self, *, seed: int) -> Observation | None:
        """What the model first sees. It may also take the data's columns by name."""

    def step(self, reply: str, /) -> tuple[Observation, float, bool]:
        """What the model sees next, this turn's reward, and whether the episode is over."""


class World:
    """An environment in any of the accepted forms."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._environment = make()
        self.figures: dict[str, float] = {}  # the numbers in the latest info

    def reset(self, seed: int, row: Mapping[str, Any]) -> list[Message]:
        reset = self._environment.reset
        keywords = Keywords(reset)
        values = {**row, "seed": seed % 2**32}  # NumPy's older generator takes no more.
        if "options" in keywords.names:
            values = {"seed": values["seed"], "options": row or None}
        result = awaited(reset(**deepcopy(keywords.among(values))))
        paired = isinstance(result, tuple) and len(result) == 2
        with_info = paired and "role" not in (result[1] or ())
        observation = result[0] if with_info else result
        return [] if observation is None else _messages(observation)

    def step(self, reply: str) -> tuple[list[Message] | None, float]:
        """What the model sees next, or None at the end, and the turn's reward."""
        result = awaited(self._environment.step(reply))
        if not isinstance(result, tuple | list) or not 3 <= len(result) <= 5:
            raise Error(f"step must return (observation, reward, done), not {result!r:.80}")
        observation, reward, *ends = result
        info = ends.pop() if isinstance(ends[-1], Mapping) else {}
        self.figures = {f"env/{name}": float(v) for name, v in info.items() if is_finite(v)}
        if not is_finite(reward):
            raise Error(f"the environment's step gave the reward {reward!r:.60}")
        return None if any(ends) else _messages(observation), float(reward)

    def close(self) -> None:
        if hasattr(self._environment, "close"):
            awaited(self._environment.close())


def _messages(observation: object) -> list[Message]:
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    if not isinstance(observation, list | tuple):
        raise Error(f"an observation must be text or a list of messages, not {observation!r:.80}")
    return clean_messages(observation, "observation")
