"""The progress of commands that may run for hours, often with their output in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from nybble.cli.output import note, progress
from nybble.compress.jobs import OnStage

_SECONDS_BETWEEN_LINES = 30
_TITLES = {
    "measuring": "Measuring the experts",
    "teaching": "Running the teacher",
    "writing": "Writing the checkpoint",
    "evaluating": "Measuring the checkpoint",
}


@contextmanager
def stages() -> Iterator[OnStage]:
    """A bar for each on a terminal. A log gets its title, and now and then the share done."""
    with ExitStack() as shown:

        @cache
        def view(stage: str) -> Callable[[int, int], None]:
            shown.close()
            title = _TITLES.get(stage, stage.capitalize())
            return shown.enter_context(progress(title)) if sys.stderr.isatty() else _logged(title)

        yield lambda stage, done, total: view(stage)(done, total)


def _logged(title: str) -> Callable[[int, int], None]:
    noted = time.monotonic()

    def note_share(done: int, total: int) -> None:
        nonlocal noted
        if total and time.monotonic() >= noted + _SECONDS_BETWEEN_LINES:
            noted = time.monotonic()
            note(f"{title}: {done / total:.1%}")

    note(title)
    return note_share
