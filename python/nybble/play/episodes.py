"""What the loop that plays episodes needs of a task. docs/reference/tasks.md has the rest."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from nybble import _core
from nybble.text.messages import Message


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


class Dialogue:  # Not an ABC, whose isinstance is slow, and is asked at every turn.
    """A game whose conversation only grows, so that each prompt continues the sampled tokens."""

    tools: Sequence[Mapping[str, Any]] = ()  # as a client would declare them
    plain = False  # the messages' contents are joined, with no template
    input_ids: Sequence[int] = ()  # in place of the opening messages
    origin = ""  # its row's file and line, to begin an error about its prompt

    @abstractmethod
    def answer(self, message: Message) -> float | None:
        """As `step`, with the reply's tool calls parsed."""

    @abstractmethod
    def cut(self) -> float:
        """The reward so far, when there is no room for another turn."""

    def step(self, reply: str) -> float | None:
        return self.answer({"role": "assistant", "content": reply})


@dataclass
class Rollout(Generic[GameT_co]):
    seed: int  # of its sampling
    place: float = 0.0  # among those that are played with it, from 0 to below 1
    adapter_version: int = 0  # the steps that the adapter which played it had taken in its run
    game: GameT_co = field(init=False, repr=False)  # missing if it could not be made
    episode: _core.Episode = field(default_factory=_core.Episode)  # the tokens as sampled
    reward: float = 0.0
    turns: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    fault: str = ""  # why it has no reward
    messages: list[Message] = field(default_factory=list)  # the last prompt, and its reply
    context: Sequence[int] = ()  # a dialogue's, in tokens
    sampled: list[int] = field(default_factory=list)  # the model's own tokens, of every turn
    longest_reply: int = 0
    cached_tokens: int = 0  # of its prompts, which the prefix cache held


def is_finite(value: Any) -> bool:  # noqa: ANN401
    """As an f32, so that the sums and squares of such values cannot overflow."""
    try:
        return math.fabs(value) < 2.0**128
    except (TypeError, ValueError, OverflowError):
        return False
