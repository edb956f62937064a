"""Reward functions: of one completion, or with TRL's signature, of a batch."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from copy import deepcopy
from functools import partial
from typing import Any

from nybble._core import Error
from nybble.play.episodes import is_finite
from nybble.play.rollout import Playing
from nybble.play.workers import Fault, awaited, call_all

Function = Callable[..., Any]
Sample = Mapping[str, Any]

_OF_ONE = ("prompt", "completion", "messages")
_OF_BATCH = ("prompts", "completions")
_OF_BOTH = ("completion_ids", "trainer_state")
_log = logging.getLogger(__name__)


def name_of(function: Function) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


class Keywords:
    """Gives a function those of some named values that it takes."""

    def __init__(self, function: Function) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = {p.name.lower(): p.name for p in named}  # as columns' names are
        self.required = {p.name.lower() for p in named if p.default is p.empty}
        self.open = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def among(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.names.get(n, n): v for n, v in values.items() if self.open or n in self.names}


class Reward:
    def __init__(self, function: Function, weight: float, columns: Collection[str]) -> None:
        self.name, self.weight = name_of(function), weight
        if not callable(function):
            raise Error(f"a reward must be a function, not {function!r:.60}")
        self.function, self._keywords = function, Keywords(function)
        self.processes = 0  # elsewhere, which run the function and keep its time limit
        names = self._keywords.names
        self._of_one = "completions" not in names and not names.keys().isdisjoint(_OF_ONE)
        own = _OF_ONE if self._of_one else _OF_BATCH
        others = [name for name in columns if name not in (*_OF_ONE, *_OF_BATCH, *_OF_BOTH)]
        self._given = (*own, *_OF_BOTH, *others)
        if missing := self._keywords.required.difference(self._given):
            raise Error(
                f"the reward {self.name} needs {min(missing)!r}, which is not a column of the "
                f"data; it may take {', '.join(self._given)}"
            )

    def values(self, samples: Sequence[Sample], how: Playing) -> list[float | Fault | None]:
        """When a batch fails, its samples are tried one by one, to find those at fault."""
        results = None
        limits = (self.processes, 0) if self.processes else (how.workers, how.timeout)
        if not self._of_one:
            [results] = call_all([partial(self._call, samples, how)], *limits)
            if isinstance(results, Fault):
                _log.warning("The reward %s: %s. Trying each sample.", self.name, results.cause)
                results = None
        if results is None:
            calls = [partial(self._call, [sample], how) for sample in samples]
            singles = call_all(calls, *limits)
            results = [one if isinstance(one, Fault) else one[0] for one in singles]
        return [self._checked(result) for result in results]

    def _call(self, samples: Sequence[Sample], how: Playing) -> list[Any]:
        lists = {name: [sample.get(name) for sample in samples] for name in self._given}
        values = {name: items[0] for name, items in lists.items()} if self._of_one else lists
        keywords = self._keywords.among({**values, "trainer_state": how.trainer_state})
        result = awaited(self.function(**deepcopy(keywords)))
        if self._of_one:
            return [result]
        ordered = isinstance(result, Collection) and not isinstance(result, Mapping | Set)
        if not ordered or len(result) != len(samples):
            cause = f"it must return a list of {len(samples)} numbers, not {result!r:.60}"
            return [Fault(cause)] * len(samples)
        return list(result)

    def _checked(self, value: Any) -> float | Fault | None:  # noqa: ANN401
        if isinstance(value, Fault):
            return Fault(f"the reward {self.name}: {value.cause}")
        if value is not None and not is_finite(value):
            return Fault(f"the reward {self.name} returned {value!r:.60}")
        return None if value is None else float(value)
