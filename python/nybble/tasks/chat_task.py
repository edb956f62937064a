"""A task made of prompts, reward functions, an environment and tools, in any combination."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from nybble._core import Error
from nybble.data.layouts import COLUMNS, CONTEXTS, REPLIES, Columns, read_prompt
from nybble.data.rows import Data, Row, read_rows
from nybble.data.sets import located, read_ids
from nybble.play.episodes import Dialogue, Rollout, is_finite
from nybble.play.rollout import Playing
from nybble.play.workers import Fault
from nybble.seeds import digest
from nybble.tasks.environments import World
from nybble.tasks.rewards import Function, Reward, name_of
from nybble.tasks.tools import declaration, respond
from nybble.text.messages import Message

_BESIDE_PROMPT = ("prompt", "system", "system_prompt", "tools")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Problem:
    row: Row
    messages: Sequence[Message] = ()
    text: bool = False  # its prompt was a string, so TRL's rewards expect strings
    input_ids: Sequence[int] = ()
    tools: Sequence[Mapping[str, Any]] = ()  # declared to the model, with no function to call
    origin: str = field(default="", repr=False)


class ChatTask:
    """docs/reference/tasks.md explains the parts. `environment` is called for each episode."""

    def __init__(
        self,
        *,
        data: Data | None = None,
        eval_data: Data | None = None,
        rewards: Function | Sequence[Function] = (),
        reward_weights: Sequence[float] | None = None,
        environment: Callable[[], Any] | None = None,
        tools: Sequence[Function] = (),
        system: str | None = None,
        plain: bool = False,
        reply_tokens: int = 256,
        max_turns: int = 16,
    ) -> None:
        functions = _listed(rewards)
        weights = [1.0] * len(functions) if reward_weights is None else _listed(reward_weights)
        if environment is None and not functions:
            raise Error("a task needs a reward function or an environment")
        if environment is None and data is None:
            raise Error("a reward function needs prompts: give --data")
        if environment is not None and not callable(environment):
            raise Error("each episode needs its own environment: give the class, not an instance")
        if len(weights) != len(functions) or not all(map(is_finite, weights)):
            raise Error(f"reward_weights must be {len(functions)} numbers, not {weights}")
        if not isinstance(system, str | None):
            raise Error(f"`system` must be a string, not {system!r:.60}")
        if not isinstance(tools, Sequence) or not all(map(callable, tools)):
            raise Error(f"`tools` must be a list of functions, not {tools!r:.60}")
        for flag, value in (("--reply-tokens", reply_tokens), ("--max-turns", max_turns)):
            if not isinstance(value, int) or not 1 <= value < 2**31:
                raise Error(f"{flag} cannot be {value!r}")
        self.environment, self.tools, self.system, self.plain = environment, tools, system, plain
        self.declarations = [declaration(tool) for tool in tools]
        self.blocking = bool(environment or tools)
        self.reply_tokens = reply_tokens
        self.max_turns = max_turns if self.blocking else 1
        self._problems = self._read(data)
        self._held_out = self._read(eval_data)
        columns = dict.fromkeys(n for p in (*self._problems, *self._held_out) for n in p.row)
        self.rewards = [Reward(f, w, columns) for f, w in zip(functions, weights, strict=True)]
        seen: Counter[str] = Counter()
        for reward in self.rewards:
            seen[reward.name] += 1
            reward.name += f"_{seen[reward.name]}" if seen[reward.name] > 1 else ""
        trained = {repr(p.messages or p) for p in self._problems}
        if shared := sum(repr(p.messages or p) in trained for p in self._held_out):
            _log.warning("%d of the held-out prompts are also in the training data", shared)

    @property
    def size(self) -> int:
        """With data, the number of rows; a game's seed is then its row's index."""
        return len(self._problems)

    @property
    def held_out(self) -> "ChatTask | None":
        """The same task on `eval_data`."""
        other = copy(self)
        other._problems = self._held_out
        return other if self._held_out else None

    @property
    def identity(self) -> dict[str, object]:
        """What a resumed run must share. Code is left out, so that a fault can be mended."""
        held_out = [problem.row for problem in self._held_out]
        return {
            "data_digest": digest([problem.row for problem in self._problems]),
            **({"eval_data_digest": digest(held_out)} if held_out else {}),
            "the rewards": [[reward.name, reward.weight] for reward in self.rewards],
            "the environment": self.environment and name_of(self.environment),
            "the tools": [name_of(tool) for tool in self.tools],
            "--system": self.system,
            "--plain": self.plain,
            "--reply-tokens": self.reply_tokens,
            "--max-turns": self.max_turns,
        }

    def game(self, seed: int) -> "_Episode":
        return _Episode(self, self._problems[seed % self.size] if self.size else _Problem({}), seed)

    def judge(self, rollouts: Sequence[Rollout["_Episode"]], how: Playing) -> None:
        """Adds the reward functions' values to finished episodes."""
        if not rollouts or not self.rewards:
            return
        samples = [rollout.game.sample(rollout.sampled) for rollout in rollouts]
        values = [reward.values(samples, how) for reward in self.rewards]
        for rollout, own in zip(rollouts, zip(*values, strict=True), strict=True):
            if self.environment is None and all(value is None for value in own):
                rollout.fault = "every reward function returned None"
            for reward, value in zip(self.rewards, own, strict=True):
                if isinstance(value, Fault):
                    rollout.fault = rollout.fault or value.cause
                elif value is not None:
                    rollout.reward += reward.weight * value
                    rollout.metrics[f"rewards/{reward.name}"] = value

    def _read(self, data: Data | None) -> list[_Problem]:
        problems = []
        for place, row in () if data is None else read_rows(data):
            with located(place):
                problems.append(replace(self._problem(row), origin=f"{place}: "))
        prompted = [problem.row for problem in problems if problem.row.get("prompt") is not None]
        if unseen := [n for n in (*CONTEXTS, "history") if any(row.get(n) for row in prompted)]:
            _log.warning(
                'Beside "prompt", the model does not see the columns %s, though it does in sft. '
                'If it should, name the prompt\'s column "instruction"',
                ", ".join(unseen),
            )
        return problems

    def _problem(self, row: Row) -> _Problem:
        if (columns := Columns(row)).listed("input_ids"):
            return _Problem(row, text=True, input_ids=list(compress(*read_ids(columns))))
        # A reference answer is for the rewards, and may be of any type.
        asked = {name: value for name, value in row.items() if name not in REPLIES}
        if row.get("prompt") is not None:  # As in TRL, the rest is for the rewards alone.
            asked = {name: row[name] for name in _BESIDE_PROMPT if name in row}
        if self.environment and COLUMNS.isdisjoint(asked):
            return _Problem(row)
        conversation = read_prompt(Columns(asked))
        messages = [{k: v for k, v in m.items() if k != "weight"} for m in conversation.messages]
        listed = any(isinstance(asked.get(name), list | tuple) for name in COLUMNS)
        tools = conversation.tools or ()
        return _Problem(row, messages, conversation.plain and not listed and not tools, tools=tools)


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


class _Episode(Dialogue):
    def __init__(self, task: ChatTask, problem: _Problem, seed: int) -> None:
        self.tools = task.declarations or problem.tools
        self.plain, self.input_ids, self.origin = task.plain, problem.input_ids, problem.origin
        self._task, self._problem, self._seed = task, problem, seed
        self._world = World(task.environment) if task.environment else None
        self._messages: list[Message] = []
        self._opening = self._turns = 0
        self._reward = 0.0
        self._counts = {"tool_calls": 0.0, "tool_errors": 0.0} if task.tools else {}

    def messages(self) -> Sequence[Message]:
        if not self._turns:
            self._open()
        return self._messages

    def answer(self, message: Message) -> float | None:
        self._messages.append(message)
        self._turns += 1
        following: list[Message] | None = None
        if self._task.tools and (calls := message.get("tool_calls")):
            responses = [respond(self._task.tools, call["function"]) for call in calls]
            following = [response for response, _ in responses]
            self._counts["tool_calls"] += len(calls)
            self._counts["tool_errors"] += sum(failed for _, failed in responses)
        elif self._world:
            following, reward = self._world.step(message["content"])
            self._reward += reward
        if following is None or self._turns == self._task.max_turns:
            return self._reward
        self._messages += following
        return None

    def cut(self) -> float:
        return self._reward

    def metrics(self) -> Mapping[str, float]:
        return self._counts | (self._world.figures if self._world else {})

    def close(self) -> None:
        if self._world:
            self._world.close()

    def sample(self, tokens: Sequence[int]) -> dict[str, Any]:
        """All that a reward function may ask for."""
        opening, rest = self._messages[: self._opening], self._messages[self._opening :]
        prompt = opening[-1]["content"] if opening else ""
        reply = next(m["content"] for m in reversed(rest) if m["role"] == "assistant")
        as_text = self._problem.text and not self._task.blocking
        return {
            **self._problem.row,
            "prompt": prompt,
            "completion": reply,
            "messages": self._messages,
            "prompts": prompt if as_text else opening,
            "completions": reply if as_text else rest,
            "completion_ids": tokens,
        }

    def _open(self) -> None:
        messages = list(self._problem.messages)
        seen = self._world.reset(self._seed, self._problem.row) if self._world else []
        if messages and [message["role"] for message in (messages[-1], *seen)] == ["user"] * 2:
            joined = f"{messages[-1]['content']}\n\n{seen[0]['content']}"
            messages[-1] = {**seen[0], "content": joined}
        else:
            messages += seen
        if not messages and not self.input_ids:
            raise Error("reset returned nothing, and no row of --data gives a prompt")
        if self._task.system and messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._task.system})
        self._messages, self._opening = messages, len(messages)
