"""Calls to users' code, which may be slow or asynchronous, and may raise or hang."""

import asyncio
import contextlib
import ctypes
import inspect
import math
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from sysconfig import get_path
from typing import Any

from nybble._core import Error

Call = Callable[[], Any]

_POLL = 0.02  # seconds
_LIBRARIES = (str(Path(__file__).parents[1]), get_path("stdlib"), get_path("purelib"), "<")
_starting_loop = threading.Lock()


@dataclass(frozen=True)
class Fault:
    """What a call gives in place of its result."""

    cause: str


class Workers:
    """Runs up to `limit` calls at once. Those with the same key run on the same thread.

    With a limit of 0 each call runs on the caller's thread, and has no timeout.
    """

    def __init__(self, limit: int, timeout: float) -> None:
        self.pending = 0
        self._inline, self._timeout = limit == 0, timeout or math.inf
        self._slots = threading.Semaphore(limit)
        self._queues: dict[int, SimpleQueue[Call | None]] = {}
        # Each call's thread and deadline. Whoever removes an entry reports that call.
        self._running: dict[int, tuple[int, float]] = {}
        self._done: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self._immediate: list[tuple[int, Any]] = []
        self._closed = False

    def submit(self, key: int, call: Call) -> None:
        self.pending += 1
        if self._inline:
            self._immediate.append((key, attempt(call)))
            return
        if key not in self._queues:
            calls = self._queues[key] = SimpleQueue()
            threading.Thread(target=self._serve, args=(key, calls), daemon=True).start()
        self._queues[key].put(call)

    def collect(self, patience: float = math.inf) -> list[tuple[int, Any]]:
        """Waits for one result, and `patience` seconds more for the others. In the keys' order."""
        if self._inline:
            finished, self._immediate, self.pending = self._immediate, [], 0
            return sorted(finished)
        results: dict[int, Any] = {}
        deadline = math.inf
        while self.pending and (time.monotonic() < deadline or not self._done.empty()):
            try:
                key, result = self._done.get(
                    timeout=max(min(deadline - time.monotonic(), _POLL), 0)
                )
            except Empty:
                self._abandon_overdue()
                continue
            results[key] = result
            self.pending -= 1
            deadline = min(deadline, time.monotonic() + patience)
        return sorted(results.items())

    def close(self) -> None:
        self._closed = True
        for calls in self._queues.values():
            calls.put(None)

    def _serve(self, key: int, calls: "SimpleQueue[Call | None]") -> None:
        for call in iter(calls.get, None):
            self._slots.acquire()
            self._running[key] = (threading.get_ident(), time.monotonic() + self._timeout)
            result = None if self._closed else attempt(call)
            if self._running.pop(key, None) is None:
                return
            self._slots.release()
            self._done.put((key, result))

    def _abandon_overdue(self) -> None:
        """A thread cannot be killed, but it can be made to raise at its next line of Python."""
        for key, (thread, deadline) in self._running.copy().items():
            if time.monotonic() > deadline and self._running.pop(key, None) is not None:
                place = _place(traceback.extract_stack(sys._current_frames().get(thread)))
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(SystemExit)
                )
                self._slots.release()
                cause = f"no answer within {self._timeout:g} s (--env-timeout){place}"
                self._done.put((key, Fault(cause)))


def call_all(calls: Sequence[Call], limit: int, timeout: float) -> list[Any]:
    with contextlib.closing(Workers(limit, timeout)) as workers:
        for key, call in enumerate(calls):
            workers.submit(key, call)
        return [result for _, result in workers.collect()]


def attempt(call: Call) -> Any:  # noqa: ANN401
    try:
        return call()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Code that a model wrote may call exit().
        return Fault(described(error))


def described(error: BaseException) -> str:
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    advice = "; --env-workers 0 runs it there" if "only works in main thread" in str(error) else ""
    return f"{kind}{error}{advice}{_place(traceback.extract_tb(error.__traceback__))}"


def _place(stack: traceback.StackSummary) -> str:
    """The innermost line that is the user's own."""
    own = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)]
    return f", at {own[-1].filename}:{own[-1].lineno}" if own else ""


def awaited(value: object) -> Any:  # noqa: ANN401
    """The result of a call that may be asynchronous. All share one loop, as clients expect."""
    if not inspect.isawaitable(value):
        return value
    with _starting_loop:
        future = asyncio.run_coroutine_threadsafe(_guarded(value), _loop())
    try:
        while not future.done():
            wait([future], _POLL)  # In short waits, so that an abandoned thread can leave.
        return future.result()
    finally:
        future.cancel()


async def _guarded(value: Awaitable[object]) -> object:
    try:
        return await value
    except SystemExit as error:  # It would stop the loop.
        raise Error(described(error)) from error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
