"""Holds back Ctrl-C and SIGTERM until a run can save."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_ECHO_SECONDS = 0.5  # A launcher or another rank may pass on a signal that has already come.
_NOTICE = b"\nStopping, once the run is saved. Ctrl-C again stops at once.\n"


class Interruption:
    def __init__(self) -> None:
        self.asked: int | None = None  # the signal
        self._asked_at = 0.0
        self._allowed = False

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """A program's own handlers stay, as does a signal that it ignores."""
        main = threading.current_thread() is threading.main_thread()
        taken = [n for n, usual in _USUAL.items() if main and signal.getsignal(n) == usual]
        for number in taken:
            signal.signal(number, self._receive)
        try:
            yield
        finally:
            for number in taken:
                signal.signal(number, _USUAL[number])

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._allowed = True
        try:
            self.deliver()
            yield
        finally:
            self._allowed = False
            self.deliver()  # also if the code within caught it

    def deliver(self) -> None:
        if self.asked == signal.SIGINT:
            raise KeyboardInterrupt
        if self.asked is not None:
            raise SystemExit(128 + self.asked)

    def _receive(self, number: int, _frame: object) -> None:
        if self.asked is not None and time.monotonic() < self._asked_at + _ECHO_SECONDS:
            return
        insists = number == self.asked == signal.SIGINT
        self.asked, self._asked_at = number, time.monotonic()
        if insists or self._allowed:
            raise KeyboardInterrupt  # A SystemExit would pass for a fault of the user's reward.
        with suppress(OSError):
            os.write(2, _NOTICE)  # The code that was interrupted may hold a stream's lock.
