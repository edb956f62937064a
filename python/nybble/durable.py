"""Writes that a kill or a power cut leaves whole, or else undone."""

import json
import os
from pathlib import Path

from nybble.files import naming


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(file: Path, text: str) -> None:
    partial = file.with_name(f"{file.name}.partial")
    try:
        with naming(file):
            partial.write_text(text, encoding="utf-8", errors="replace")
            sync(partial)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    partial.replace(file)


def write_json(file: Path, value: object) -> None:
    write_text(file, json.dumps(value, indent=2) + "\n")
