"""The page that a command leaves beside what it wrote."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any, TypeGuard

from nybble._core import Error
from nybble.durable import write_json
from nybble.files import StrPath, read_object
from nybble.reports.plots import Plot

REPORT_FILE = "nybble-report.html"
_SUMMARY_FILE = "nybble-summary.json"
_SUMMARY_FORMAT = 1

# These differ from run to run. Without them, the same job always gives the same folder.
_INCIDENTAL = ("resumed_files", "seconds")

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 46rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.1rem; margin: 2rem 0 0.5rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.1rem 1rem 0.1rem 0; text-align: left; vertical-align: top; }
summary { margin-top: 1rem; cursor: pointer; }
pre { margin: 0 0 0.5rem 1rem; white-space: pre-wrap; overflow-wrap: anywhere; }
.warning { border-left: 4px solid #d1741f; padding: 0.3rem 0.8rem; background: #d1741f22; }
"""


def write_once(folder: StrPath, job: object, write: Callable[[], str]) -> dict[str, Any]:
    """The summary that `write` gives as JSON, once it has made a checkpoint in `folder`.

    That stays there until the report is saved, so a run of the same `job` need not write again.
    """
    file, header = Path(folder) / _SUMMARY_FILE, {"format": _SUMMARY_FORMAT, "job": repr(job)}
    record = read_object(file) if file.is_file() else {}
    if not header.items() <= record.items():
        record = {**header, "summary": json.loads(write())}
        with _after_the_model(file):
            write_json(file, record)
    return dict(record["summary"])


def save_report(
    folder: StrPath, title: str, summary: Mapping[str, Any], plots: Iterable[Plot] = ()
) -> dict[str, Any]:
    """Writes one page that needs no other file, and returns the summary with its path."""
    shown = {name: value for name, value in summary.items() if name not in _INCIDENTAL}
    file = Path(folder) / REPORT_FILE
    with _after_the_model(file):
        file.write_text(page(title, shown, plots), encoding="utf-8", errors="backslashreplace")
    file.with_name(_SUMMARY_FILE).unlink(missing_ok=True)
    return {**summary, "report": str(file)}


@contextmanager
def _after_the_model(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"{file}: {error.strerror}. The model there is whole, and only its report is missing"
        ) from error


def page(
    title: str,
    summary: Mapping[str, Any],
    plots: Iterable[Plot],
    *,
    warnings: Iterable[str] = (),
    samples: Iterable[tuple[str, Mapping[str, str]]] = (),
) -> str:
    """Each sample is a title and some labelled texts. No text is taken as markup."""
    notices = (f'<p class="warning">{escape(warning)}</p>' for warning in warnings)
    parts = [*_head(title), *notices, *_body(summary, plots, samples), "</html>"]
    return "\n".join(parts) + "\n"


def _head(title: str) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width">'
    yield f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>"


def _body(
    summary: Mapping[str, Any],
    plots: Iterable[Plot],
    samples: Iterable[tuple[str, Mapping[str, str]]],
) -> Iterator[str]:
    tables = {name: value for name, value in summary.items() if is_table(value)}
    facts = [(name, value) for name, value in summary.items() if name not in tables and value != []]
    yield _table([], [(name.replace("_", " "), value) for name, value in facts])
    for plot in plots:
        if drawing := plot.svg():
            yield f"<h2>{escape(plot.title)}</h2>{drawing}"
    for index, (title, texts) in enumerate(samples):
        yield "<details>" if index else "<h2>Samples</h2><details open>"
        yield f"<summary>{escape(title)}</summary>"
        yield from (f"<b>{escape(name)}</b><pre>{escape(t)}</pre>" for name, t in texts.items())
        yield "</details>"
    for name, rows in tables.items():
        table = _table(list(rows[0]), [[row.get(key) for key in rows[0]] for row in rows])
        yield f"<details><summary>{escape(name.replace('_', ' '))}</summary>{table}</details>"


def is_table(value: object) -> TypeGuard[list[Mapping[str, object]]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _table(head: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ["".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in head)]
    lines += ("".join(f"<td>{escape(brief(value))}</td>" for value in row) for row in rows)
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines if line) + "</table>"


def brief(value: object) -> str:
    """Any value of a summary, on one line."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {brief(item)}" for name, item in value.items())
    if isinstance(value, list):
        return "; ".join(map(brief, value))
    if isinstance(value, float):
        return f"{value:.5g}"
    return f"{value:,}" if type(value) is int else str(value)
