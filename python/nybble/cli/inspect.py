"""The inspect command."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from typer import Option

import nybble
from nybble import Error
from nybble.cli.flags import Json, Name
from nybble.cli.output import show, write


def inspect(
    name: Name,
    all_scales: Annotated[
        bool, Option("--all-scales", help="Read every block scale, however long that takes.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Also fail for what is wrong only in SGLang or vLLM.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what a checkpoint holds, and what would go wrong in nybble, SGLang or vLLM."""
    report = nybble.inspect(name, all_scales=all_scales)
    if as_json:
        show(report, as_json)
    else:
        show({key: value for key, value in report.items() if not key.endswith("problems")}, as_json)
        write("".join(f"{line}\n" for line in _problems(report)))
    if report["problems"]:
        raise Error(f"{name} cannot be loaded: {report['problems'][0]}")
    if strict and report["engine_problems"]:
        first = report["engine_problems"][0]
        raise Error(f"{name} would go wrong in {first['engines']}: {first['message']}")


def _problems(report: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"In nybble: {problem}" for problem in report["problems"])
    for problem in report["engine_problems"]:
        more = f" (and {problem['count'] - 1:,} more like it)" if problem["count"] > 1 else ""
        yield f"In {problem['engines']}: {problem['message']}{more}"
