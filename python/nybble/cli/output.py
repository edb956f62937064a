"""Results go to standard output; progress and messages to standard error. Nothing is markup."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from nybble.cli.live import RunView, headline
from nybble.decoding import printable
from nybble.reports.page import brief, is_table
from nybble.run import Metrics, OnStep
from nybble.run.journal import storable

_console = Console(stderr=True, markup=False, emoji=False, highlight=False)
_reserved: list[TextIO] = []


def note(text: str, *, style: str | None = None, end: str = "\n") -> None:
    _console.print(printable(text), style=style, end=end, soft_wrap=True)


def reserve_standard_output() -> None:
    """From now on it holds only results. What users' code prints goes to standard error."""
    sys.stdout.flush()
    _reserved.append(os.fdopen(os.dup(1), "w", encoding="utf-8"))
    os.dup2(2, 1)
    sys.stdout = sys.stderr


def standard_output() -> TextIO:
    """Where results go, whether or not it has been reserved."""
    return _reserved[0] if _reserved else sys.stdout


def write(text: str) -> None:
    stream = standard_output()
    print(printable(text) if stream.isatty() else text, end="", file=stream, flush=True)


def show(result: Mapping[str, object], as_json: bool) -> None:
    lines = [json.dumps(result)] if as_json else _outline(result)
    write("".join(line + "\n" for line in lines))


def _outline(values: Mapping[str, object]) -> Iterator[str]:
    """A line a value, and a table for a list of objects. Empty lists are left out."""
    width = max(map(len, values))
    for name, value in values.items():
        if is_table(value):
            rows = [list(value[0]), *([brief(cell) for cell in row.values()] for row in value)]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            yield name
            yield from ("  " + "  ".join(map(str.rjust, row, widths)) for row in rows)
        elif value != []:
            yield f"{name:{width}}  {brief(value)}"


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and the function that takes how much is done and the total."""
    with Progress(
        TextColumn(title, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=_console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not _console.is_terminal,
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def training(title: str, as_json: bool) -> Iterator[OnStep]:
    """The function that reports each step: in a live view on a terminal, and else as a line."""
    view, live = RunView(title), _console.is_terminal and not _console.is_dumb_terminal
    redirect = sys.stdout.isatty()

    def on_step(line: Metrics) -> None:
        if live:
            view.latest = line
        else:
            note(headline(line))
        if as_json:
            show(storable({name: line[name] for name in line if name != "steps"}), as_json)

    with Live(view, console=_console, redirect_stdout=redirect) if live else nullcontext():
        yield on_step
