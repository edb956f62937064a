"""Rank 0's side of a call that every rank makes.

An object that the ranks made together is a `Shared` here. Calling one of its methods sends the call
to the others, makes it here too, and gives this rank's result once all have ended.
"""

import functools
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from nybble import _core
from nybble._core import Error
from nybble.ranks.member import Member, find_callable
from nybble.ranks.messages import HELD, Callback, Reference, encode

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def on_ranks(
    function: Callable[_Arguments, _Result], beside: object = None
) -> Callable[_Arguments, _Result]:
    """One of the engine's functions or classes, called on all ranks that hold its arguments, or
    that hold `beside`. With one rank it is a plain call."""

    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        for value in (beside, *arguments, *named.values()):
            if isinstance(value, Shared):
                return cast(
                    "_Result", value.caller.call(function.__qualname__, *arguments, **named)
                )
        return function(*arguments, **named)

    return call


class Shared:
    def __init__(self, caller: "Caller", number: int, local: object) -> None:
        self.caller, self.number, self.local = caller, number, local

    def __getattr__(self, name: str) -> object:
        value = getattr(self.local, name)
        if isinstance(self.local, _core.Service):
            return value  # Its loop tells the other ranks what to do, by itself.
        if isinstance(value, HELD):
            return self.caller.call(f":{name}", self)
        return functools.partial(self.caller.call, f".{name}", self) if callable(value) else value

    def __del__(self) -> None:
        if isinstance(self.local, _core.Service):
            self.local.close(drain=False)
        self.caller.released.append(self.number)


class Caller:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.released: list[int] = []  # The others hear of these with the next call.
        self._calls = 0
        self._lock = threading.RLock()
        self._calling = False
        self._sent_off = False
        self._services: list[_core.Service] = []

    def call(self, name: str, /, *arguments: object, **named: object) -> object:
        with self._lock:
            self._announce(name, arguments, named)
            self._calling = True
            try:
                local = find_callable(name, [self._here(value) for value in arguments])
                result = local(**{key: self._here(value, key) for key, value in named.items()})
            except BaseException as error:
                self._conclude(str(error) or type(error).__name__)
                raise
            finally:
                self._calling = False
            self._conclude("")
            if isinstance(result, _core.Service):
                self._services.append(result)
            return Shared(self, self._calls, result) if isinstance(result, HELD) else result

    def send_off(self, name: str, *arguments: object) -> None:
        """A call that only the others make. Their reports are read before the next one."""
        with self._lock:
            self._announce(name, arguments, {})
            self._sent_off = True

    def _announce(self, name: str, arguments: tuple[object, ...], named: dict[str, object]) -> None:
        self._services = [service for service in self._services if not service.closed]
        if self._calling or self._services:
            raise Error(
                "these ranks are busy, in a call or in a server, and do one thing at a time"
            )
        if self._sent_off:
            self._sent_off = False
            self._conclude("")
        released = self.released[:]
        theirs = [self._there(value) for value in arguments]
        theirs_named = {key: self._there(value, key) for key, value in named.items()}
        message = (self._calls + 1, name, theirs, theirs_named, released, Path.cwd())
        self.member.crew.send(encode(message))
        del self.released[: len(released)]
        self._calls += 1

    def _conclude(self, error: str) -> None:
        """An error leaves the job fit for more calls only if no rank is left out of step."""
        crew = self.member.crew
        crew.set_error(error)
        reports = [json.loads(report) for report in crew.collect()]
        failures = [(rank, report["error"]) for rank, report in enumerate(reports, 1)]
        failures = [(rank, text) for rank, text in failures if text]
        if failures and not error:
            crew.fail_job("rank {} failed: {}".format(*failures[0]))
        elif error and self.member.surplus() + sum(report["surplus"] for report in reports):
            crew.fail_here(error)
        crew.set_error("")
        if crew.fault is not None:
            raise Error(crew.fault)

    def _there(self, value: object, name: str = "") -> object:
        if isinstance(value, Shared):
            if value.caller is not self:
                raise Error("models that are used together must be on the same ranks")
            return Reference(value.number)
        if callable(value):
            return None if name == "on_progress" else Callback()
        return value

    def _here(self, value: object, name: str = "") -> object:
        if isinstance(value, Shared):
            return value.local
        return self._relayed(value) if callable(value) and name != "on_progress" else value

    def _relayed(self, callback: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: Any) -> object:  # noqa: ANN401
            try:
                answer = callback(*arguments)
                message = encode((True, answer))
            except BaseException:
                with suppress(Error):
                    self.member.crew.send(encode((False, None)))
                raise
            self.member.crew.send(message)
            return answer

        return call
