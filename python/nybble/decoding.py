"""Text files as people save them: UTF-8, UTF-16 or UTF-32, with any line ends, gzipped or not."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from nybble._core import Error

_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LARGEST_SETTINGS = 512 << 20
_ALWAYS_READ = 64 << 20  # characters, whatever the size on disk
_MOST_INFLATION = 100


def printable(text: str) -> str:
    """Without the control characters by which text could drive a terminal."""
    return _CONTROLS.sub("\ufffd", text)


def read_text(file: Path) -> str:
    """The whole of a file that holds settings, a tokenizer or a program."""
    if file.stat().st_size > _LARGEST_SETTINGS:
        raise Error(f"{file} is over {_LARGEST_SETTINGS >> 20} MiB, too large for settings")
    with file.open("rb") as stored:
        return "".join(decoded(stored, str(file), by_line=False))


def read_lines(file: Path) -> Iterator[str]:
    with file.open("rb") as stored:
        yield from decoded(stored, str(file), by_line=True)


def refuse_pointer(stored: io.BufferedReader, name: str) -> None:
    if stored.peek().startswith(b"version https://git-lfs"):
        raise Error(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull` there")


def decoded(stored: io.BufferedReader, name: str, *, by_line: bool) -> Iterator[str]:
    refuse_pointer(stored, name)
    packed = stored.peek().startswith(b"\x1f\x8b")
    most = max(_ALWAYS_READ, _MOST_INFLATION * os.fstat(stored.fileno()).st_size)
    try:
        raw = gzip.GzipFile(fileobj=stored) if packed else stored
        text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
        read, length, line = text.readline if by_line else text.read, 0, 1
        while piece := read(most):
            if found := _UNDECODED.search(piece):
                line += piece.count("\n", 0, found.start())
                column = found.start() - piece.rfind("\n", 0, found.start())
                where = f"byte {ord(found[0]) & 0xFF:#04x} in column {column}"
                raise Error(f"{name}:{line}: not UTF-8 text ({where}); save it as UTF-8")
            length = len(piece) + (length if packed else 0)
            if length >= most:
                raise Error(f"{name}:{line}: over {most:,} characters; give it as a plain file")
            line += piece.count("\n")
            yield piece
    except (UnicodeDecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise Error(f"{name}: the file is damaged or cut short: {error}") from error
