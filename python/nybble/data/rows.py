"""Data files to rows: JSON lines, JSON, CSV, Parquet and plain text, as people save them."""

import csv
import glob
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, cast

from nybble._core import Error
from nybble.data.layouts import COLUMNS, folded, from_cell
from nybble.decoding import read_lines, refuse_pointer
from nybble.files import StrPath, at_home

Row = Mapping[str, Any]
Data = StrPath | list[Path] | Iterable[Row]
_Placed = Iterator[tuple[str, object]]

_WRAPPERS = ("data", "rows", "examples", "instances", "train")
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_GLANCE = 4096  # characters of a line that may say what a misnamed file holds
_NAME_WORDS = 4  # at most, in the name of such a file's column
_OPENING = re.compile(r'\[?\s*\{\s*"')
_KEY = re.compile(r'"(\w+)"\s*:')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_log = logging.getLogger(__name__)


def describe(data: Data) -> str:
    return ", ".join(map(str, _paths(data))) or "the data"


def read_rows(data: Data) -> Iterator[tuple[str, Row]]:
    """Each row with its column names in lower case, after the place to name in an error."""
    rows: _Placed
    if files := [file for path in _paths(data) for file in files_at(path)]:
        rows = chain.from_iterable(map(_read, files))
    elif isinstance(data, Iterable):
        rows = ((f"row {number}", row) for number, row in enumerate(data, 1))
    else:
        raise Error(f"data must be a file or rows, not {data!r:.40}")
    place = None
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise Error(f"{place}: expected a JSON object, not {row!r:.40}")
        yield place, folded(row, f"{place}: ")
    if place is None:
        piped = any(file.is_fifo() for file in files)
        raise Error(f"{describe(data)}: there are no rows" + "; a pipe is read only once" * piped)


def require_files(*paths: Path | None) -> None:
    """So that a mistake need not wait for a model to load. A pipe is left unread."""
    for path in filter(None, paths):
        for file in filter(Path.is_file, files_at(path)):
            next(_read(file), None)


def files_at(path: Path) -> list[Path]:
    """The file itself, or those that it matches as a pattern, in the order of their names."""
    if path.is_dir():
        raise Error(f"{path} is a folder; name its files by a pattern, such as '{path}/train-*'")
    names = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if files := [file for file in map(Path, names) if not file.is_dir()]:
        return files
    if len(path.parts) == 2 and not path.suffix and not path.parent.exists():
        raise Error(
            f"{path}: no such file. If it is a data set on Hugging Face, fetch it with "
            f"`hf download {path} --repo-type dataset --local-dir DIR`, and name its files"
        )
    raise Error(f"{path}: no such file")


def _paths(data: Data) -> list[Path]:
    """None, if it is the rows themselves."""
    if isinstance(data, str | PathLike):
        return [at_home(data)]
    if isinstance(data, list) and all(isinstance(item, Path) for item in data):
        return list(map(at_home, cast("list[Path]", data)))
    return []


def _read(file: Path) -> _Placed:
    kind = Path(file.name.lower().removesuffix(".gz")).suffix
    if kind == ".parquet":
        return _parquet(file)
    if kind in (".xlsx", ".xls", ".ods", ".arrow", ".zip", ".zst"):
        raise Error(f"{file}: {kind} files are not read; save it as JSON lines, CSV or Parquet")
    rest = read_lines(file)
    if kind == ".md":
        return iter([(str(file), {"text": "".join(rest)})])
    top = list(islice(rest, _TITLE_LINES))
    glance, lines = "".join(line[:_GLANCE] for line in top).lstrip(), chain(top, rest)
    if _opens_row(glance):
        return _json(file, lines)
    if kind in (".csv", ".tsv") or _opens_table(glance):
        return _table(file, lines)
    if kind == ".txt":
        return iter([(str(file), {"text": "".join(lines)})])
    return _json(file, lines)


def _opens_row(glance: str) -> bool:
    """Notepad adds .txt to any name."""
    return bool(_OPENING.match(glance)) and _names_a_column(_KEY.findall(glance[:_GLANCE]))


def _opens_table(glance: str) -> bool:
    """Excel's "Unicode Text" is a table named .txt, with tabs and perhaps a title.

    A sentence with commas may name two columns too, but has longer phrases.
    """
    lines = glance.lower().split("\n")[:3]
    first = re.split(f"[{_DELIMITERS}]", lines[0])
    headers = [line.split("\t") for line in lines]
    if all(len(name.split()) <= _NAME_WORDS for name in first):
        headers.append(first)
    return any(len({name.strip('" ') for name in header} & COLUMNS) > 1 for header in headers)


def _json(file: Path, lines: Iterator[str]) -> _Placed:
    """Reads line by line for as long as each line is one object."""
    for number, line in enumerate(lines, 1):
        if _BETWEEN_VALUES.fullmatch(line):
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            yield from _json_values(file, "".join(chain([line], lines)), number)
            return
        yield from _unwrapped(f"{file}:{number}", value)


def _json_values(file: Path, text: str, first_line: int) -> _Placed:
    """Values one after another or in a list, each with the line on which it starts."""
    decoder = json.JSONDecoder()
    line, counted, at, in_list = first_line, 0, 0, False
    while (gap := _BETWEEN_VALUES.match(text, at)) and (at := gap.end()) < len(text):
        if text[at] == ("]" if in_list else "["):
            in_list, at = not in_list, at + 1
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            where = f"line {first_line + error.lineno - 1}, column {error.colno}"
            where += f", at {text[error.pos : error.pos + 20]!r}"
            raise Error(f"{file}:{line}: not valid JSON: {error.msg} ({where})") from error
        except (ValueError, RecursionError) as error:
            raise Error(f"{file}:{line}: not valid JSON: {error}") from error
        yield from _unwrapped(f"{file}:{line}", value)
    if in_list:
        raise Error(f"{file}:{line}: the list of rows is never closed; is the file cut short?")


def _unwrapped(place: str, value: object) -> _Placed:
    """A row, or the rows of an object such as {"data": [...]}."""
    if isinstance(value, dict) and not _names_a_column(value):
        lists = [key for key in _WRAPPERS if isinstance(value.get(key), list)]
        if len(lists) == 1:
            yield from ((f"{place}: row {n}", row) for n, row in enumerate(value[lists[0]], 1))
            return
    yield place, value


def _names_a_column(names: Iterable[str]) -> bool:
    return any(name.strip().lower() in COLUMNS for name in names)


def _table(file: Path, lines: Iterator[str]) -> _Placed:
    csv.field_size_limit(2**31 - 1)
    top = list(islice(lines, _TITLE_LINES))
    skipped, delimiter = _find_header(file, top)
    if any(line.strip(f"{_DELIMITERS} \n") for line in top[:skipped]):
        _log.info("%s: the header is on line %d; the lines above are not read", file, skipped + 1)
    spaced = top[skipped].count(delimiter) == top[skipped].count(f"{delimiter} ") > 0
    reader = csv.reader(
        chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    place = f"{file}:{skipped + 1}"
    try:
        header = next(reader)
        names = [name.strip().lower() for name in header]
        if twice := next((n for n, count in Counter(names).items() if n and count > 1), None):
            raise Error(f'{place}: two columns are named "{twice}"')
        while True:
            place = f"{file}:{skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            again = [cell.strip('\ufeff"') for cell in cells] == header  # Files were joined.
            if again or not "".join(cells).strip():
                continue
            if len(cells) < len(_filled(names)) or len(_filled(cells)) > len(_filled(names)):
                raise Error(
                    f"{place}: {len(cells)} cells under {len(_filled(names))} columns; "
                    f"text that holds {delimiter!r} or a line break needs quotation marks"
                )
            pairs = zip(names, cells, strict=False)
            yield place, {name: from_cell(cell) for name, cell in pairs if name}
    except csv.Error as error:
        raise Error(f"{place}: not valid CSV: {error}; check its quotation marks") from error


def _filled(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _find_header(file: Path, top: list[str]) -> tuple[int, str]:
    """The first line that names a known column, and the delimiter that divides it most."""
    marks = "\t" * (".tsv" in file.name.lower()) + _DELIMITERS  # The first wins a single column.
    for index, line in enumerate(top):
        splits = {mark: next(csv.reader([line], delimiter=mark), []) for mark in marks}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        if _names_a_column(splits[delimiter]):
            return index, delimiter
    raise Error(
        f'{file}: no header names the columns, as "prompt,completion" or "text" would; '
        f"the file starts with {''.join(top[:1]).strip()!r:.80}"
    )


def _parquet(file: Path) -> _Placed:
    with file.open("rb") as stored:
        refuse_pointer(stored, str(file))
    try:
        from pyarrow import ArrowException, parquet  # noqa: PLC0415 (an extra)
    except ImportError as error:
        raise Error(f"{file}: reading Parquet needs `pip install 'nybble[parquet]'`") from error
    try:
        batches = parquet.ParquetFile(file).iter_batches(batch_size=1024)
        for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
            yield f"{file}: row {number}", _without_null_fields(row, keep=True)
    except (ArrowException, OSError) as error:
        raise Error(f"{file}: not a Parquet file that can be read: {error}") from error


def _without_null_fields(value: object, *, keep: bool = False) -> object:
    """Parquet gives every object in a column the fields of all the others, as nulls."""
    if isinstance(value, list):
        return [_without_null_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_null_fields(item)
        for key, item in value.items()
        if item is not None or keep or key in ("content", "value")
    }
