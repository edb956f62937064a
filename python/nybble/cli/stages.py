"""The progress of commands that may run for hours, often with their output in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nybble.cli.output import note, progress

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def stage(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. A log gets the title, and now and then the share that is done."""
    if sys.stderr.isatty():
        with progress(title) as advance:
            yield advance
        return
    noted = time.monotonic()

    def note_share(done: int, total: int) -> None:
        nonlocal noted
        if total and time.monotonic() >= noted + _SECONDS_BETWEEN_LINES:
            noted = time.monotonic()
            note(f"{title}: {done / total:.1%}")

    note(title)
    yield note_share
