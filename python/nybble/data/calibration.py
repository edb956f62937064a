"""The sample of data on which a model is quantized, pruned or distilled."""

import heapq
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import cast

from nybble._core import Error
from nybble.data.rows import Data, Row, describe, read_rows
from nybble.data.sets import Tokenization, iter_tokens
from nybble.options import Options, option
from nybble.seeds import derive_seed, digest

_log = logging.getLogger(__name__)
_SPARE = 2


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(Options):
    samples: int = option(512, "Sequences to draw, from all of the data together.", least=1)
    max_length: int = option(2048, "The most tokens in a sequence.", least=2)
    seed: int = 0


@dataclass
class Source:
    """What became of one source's rows: each is used, held out, skipped or unused."""

    source: str
    rows: int = 0
    used: int = 0
    held_out: int = 0
    skipped: int = 0  # blank; or drawn, but a repeat or a single token
    unused: int = 0
    sequences: int = 0
    tokens: int = 0


@dataclass
class Calibration:
    sequences: list[list[int]] = field(default_factory=list)
    held_out: list[list[int]] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)

    @property
    def digest(self) -> str:
        return digest((self.sequences, self.held_out))

    def report(self) -> list[dict[str, object]]:
        return [asdict(source) for source in self.sources]


@dataclass(frozen=True)
class _Window:
    source: int
    row: int
    tokens: list[int]


def load_calibration(
    folder: Path,
    sources: Data | Sequence[Data],
    options: CalibrationOptions | None = None,
    held_out: int = 0,
) -> Calibration:
    """Draws sequences in equal shares from files or lists of rows, for the model in `folder`.

    `held_out` more are drawn and kept apart. Short data is shared out in the same proportion.
    """
    options = options or CalibrationOptions()
    listed = _as_list(sources)
    tokenization = Tokenization(folder)
    wanted = options.samples + held_out
    result = Calibration(sources=[Source(describe(data)) for data in listed])
    draws = [
        _draw(tokenization, data, number, result.sources[number], options, wanted)
        for number, data in enumerate(listed)
    ]
    windows, repeats = _take_distinct(_interleave(draws), wanted)
    if not windows:
        raise Error(f"{', '.join(map(describe, listed))}: no row has two tokens")

    kept = min(max(1, len(windows) * options.samples // wanted), options.samples)
    if kept < options.samples:
        _log.warning("the data gives %d of the %d sequences asked for", kept, options.samples)
    result.sequences = [window.tokens for window in windows[:kept]]
    result.held_out = [window.tokens for window in windows[kept:]]
    for number, source in enumerate(result.sources):
        used, apart, repeated = (
            [window for window in group if window.source == number]
            for group in (windows[:kept], windows[kept:], repeats)
        )
        _account(source, used, apart, repeated)
    return result


def _as_list(sources: Data | Sequence[Data]) -> list[Data]:
    if isinstance(sources, str | PathLike):
        return [sources]
    items = list(sources)
    if not items:
        raise Error("there is no calibration data")
    several = [item for item in items if not isinstance(item, Mapping)]
    return several if len(several) == len(items) else [cast("list[Row]", items)]


def _draw(
    tokenization: Tokenization,
    data: Data,
    number: int,
    source: Source,
    options: CalibrationOptions,
    wanted: int,
) -> list[_Window]:
    """Windows of a source in a seeded order: one of each row, before a second of any."""

    def numbered() -> Iterator[tuple[int, int, str, Row]]:
        for place, row in read_rows(data):
            source.rows += 1
            if _is_blank(row):
                source.skipped += 1
            else:
                yield derive_seed("calibration", options.seed, source.rows), source.rows, place, row

    length = min(options.max_length, tokenization.max_positions)
    by_row: list[list[_Window]] = []
    # Every row is read, and only those drawn are tokenized. Some are spare, for the skipped.
    for rank, index, place, row in heapq.nsmallest(_SPARE * wanted, numbered()):
        tokens = _row_tokens(tokenization, place, row)
        starts = sorted(range(0, len(tokens) - 1, length), key=lambda at: derive_seed(rank, at))
        if starts:
            by_row.append([_Window(number, index, tokens[at : at + length]) for at in starts])
        else:
            source.skipped += 1
    return list(_interleave(by_row))


def _is_blank(row: Row) -> bool:
    """Text that was split into lines has many such rows."""
    return all(value is None or not str(value).strip() for value in row.values())


def _row_tokens(tokenization: Tokenization, place: str, row: Row) -> list[int]:
    try:
        return next(iter_tokens(tokenization, [row]))
    except Error as error:
        raise Error(f"{place}: {str(error).removeprefix('row 1: ')}") from error


def _interleave(lists: list[list[_Window]]) -> Iterator[_Window]:
    return (window for turn in zip_longest(*lists) for window in turn if window is not None)


def _take_distinct(windows: Iterator[_Window], count: int) -> tuple[list[_Window], list[_Window]]:
    """The first `count` different windows, and the repeats that were passed over."""
    taken: dict[tuple[int, ...], _Window] = {}
    repeats = []
    for window in windows:
        if taken.setdefault(tuple(window.tokens), window) is not window:
            repeats.append(window)
        if len(taken) == count:
            break
    return list(taken.values()), repeats


def _account(
    source: Source, used: list[_Window], held_out: list[_Window], repeats: list[_Window]
) -> None:
    counted = {window.row for window in used}
    source.used = len(counted)
    counted |= {window.row for window in held_out}
    source.held_out = len(counted) - source.used
    source.skipped += len({window.row for window in repeats} - counted)
    source.unused = source.rows - len(counted) - source.skipped
    source.sequences = len(used)
    source.tokens = sum(len(window.tokens) for window in used)
