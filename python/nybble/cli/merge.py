"""The merge command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import nybble
from nybble.cli.calibration import Length, Samples
from nybble.cli.ending import conclude
from nybble.cli.flags import SWEEP_FLAGS, Json, Loading, Name, Seed, with_option_flags
from nybble.cli.stages import stage
from nybble.compress.merge import LENGTH, SAMPLES, merge_plots


@with_option_flags(without=("adapter", "activations", *SWEEP_FLAGS))
def merge(
    name: Name,
    adapter: Annotated[str, Option(metavar="DIR", help="A PEFT LoRA folder, or a run's folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the checkpoint.")],
    *,
    rounding: Annotated[
        Literal["auto", "nearest", "preserving"],
        Option(help="auto preserves the update in NVFP4 and FP8, and rounds others to nearest."),
    ] = "auto",
    dequantize: Annotated[
        bool, Option("--dequantize", help="Write every quantized weight in BF16.")
    ] = False,
    data: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Rows or text on which to compare with the unmerged adapter."),
    ] = None,
    samples: Samples = SAMPLES,
    length: Length = LENGTH,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Fold an adapter into a checkpoint. Run it again to finish one that was interrupted."""
    report = nybble.merge(
        name,
        adapter,
        out,
        rounding=rounding,
        dequantize=dequantize,
        data=data or None,
        samples=samples,
        length=length,
        seed=seed,
        stages=stage,
        **loading.placement(),
    )
    if not as_json:
        del report["warnings"]  # They have been shown.
    conclude(report, as_json, merge_plots(report))
