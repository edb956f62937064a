"""The quantize command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import nybble
from nybble.cli.flags import Json, Name, split_names
from nybble.cli.output import progress, show


def quantize(
    name: Name,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the checkpoint.")],
    also: Annotated[
        list[str] | None, Option(metavar="NAMES", help="More layers, such as o_proj,q_b_proj.")
    ] = None,
    scales: Annotated[
        Literal["search", "modelopt"],
        Option(help="Search block scales for the least error, or write ModelOpt's own bytes."),
    ] = "search",
    as_json: Json = False,
) -> None:
    """Write a checkpoint in NVFP4, with no calibration data."""
    with progress("Quantizing") as advance:
        summary = nybble.quantize(
            name, out, also=split_names(also), scales=scales, on_progress=advance
        )
    show(summary, as_json)
