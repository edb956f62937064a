"""The command line."""

import io
import logging
import os
import sys
import threading
import time
from pathlib import Path

from nybble._core import Error, explain_bus_errors
from nybble.cli.commands import app
from nybble.cli.output import LogHandler, note
from nybble.ranks.job import fault_handlers

_SECONDS_AFTER_A_FAULT = 2
_first_error = threading.Lock()


def main() -> None:
    _open_closed_streams()
    explain_bus_errors()
    logger = logging.getLogger("nybble")
    logger.addHandler(LogHandler())
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write in any script.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    fault_handlers.append(_end_with)
    try:
        app(prog_name="nybble")
    except (Error, OSError) as error:
        _report(_cause(error))
        sys.exit(1)
    except MemoryError:
        _report("out of memory; try a lower --batch-tokens or --max-length")
        sys.exit(1)
    except Exception as error:
        if os.environ.get("NYBBLE_TRACEBACK"):
            raise
        _report(f"unexpected {type(error).__name__}: {error}\nNYBBLE_TRACEBACK=1 shows where.")
        sys.exit(1)


def _open_closed_streams() -> None:
    """Otherwise the next file to be opened would take a stream's number, and get its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def _report(cause: str) -> None:
    if _first_error.acquire(blocking=False):
        note(f"Error: {cause}", style="red")


def _end_with(fault: str) -> None:
    """The main thread usually meets the fault too, and cleans up; but it may be busy or idle."""
    _report(fault)
    time.sleep(_SECONDS_AFTER_A_FAULT)
    os._exit(1)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
