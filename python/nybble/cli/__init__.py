"""The command line."""

import io
import logging
import os
import sys

from nybble._core import Error
from nybble.cli.commands import app
from nybble.cli.output import LogHandler, note


def main() -> None:
    logger = logging.getLogger("nybble")
    logger.addHandler(LogHandler())
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write in any script.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="nybble")
    except (Error, OSError) as error:
        note(f"Error: {_cause(error)}", style="red")
        sys.exit(1)
    except MemoryError:
        note("Error: out of memory; try a lower --batch-tokens or --max-length", style="red")
        sys.exit(1)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
