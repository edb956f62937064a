"""The verify command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import nybble
from nybble import Check, Error
from nybble.cli.flags import Json, Loading, Name, Seed, with_option_flags
from nybble.cli.output import note, progress, show, write
from nybble.cli.start import check_scoring
from nybble.data.rows import require_files
from nybble.evaluation.checks import MAX_BITS


@with_option_flags()
def verify(
    name: Name,
    *,
    data: Annotated[
        Path | None, Option(metavar="FILE", help="Text in place of the built-in English.")
    ] = None,
    max_bits: Annotated[float, Option(min=0, help="The most bits a byte that pass.")] = MAX_BITS,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Check new weights or hardware: perplexity, recall, a gradient step and the sampler."""
    require_files(data)
    check_scoring(name, loading)
    model = loading.load(name)
    note(f"Checking {name} on {model.core.description}")

    def on_check(check: Check) -> None:
        if as_json:
            line = {"check": check.check, "verdict": check.verdict, "detail": check.detail}
            show({**line, **check.figures}, as_json)
        else:
            write(f"{check.verdict:7}  {check.check:13}  {check.detail}\n")

    with progress("Checking"):
        checks = nybble.verify(model, data, max_bits=max_bits, seed=seed, on_check=on_check)
    if failed := [check.check for check in checks if check.verdict == "failed"]:
        raise Error(f"{name} failed these checks: {', '.join(failed)}")
