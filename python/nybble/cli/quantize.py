"""The quantize command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

import nybble
from nybble.cli.calibration import HeldOut, Length, OptionalCalibrationFiles, Samples
from nybble.cli.ending import conclude
from nybble.cli.flags import SWEEP_FLAGS, Json, Loading, Name, Seed, split_names, with_option_flags
from nybble.cli.stages import stage
from nybble.compress.quantize import quantize_plots
from nybble.data.calibration import CalibrationOptions

_NEEDING_DATA = ("samples", "length", "held_out", "span")


@with_option_flags(without=("activations", *SWEEP_FLAGS))
def quantize(
    context: Context,
    name: Name,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the checkpoint.")],
    *,
    recipe: Annotated[
        Literal["auto", "routed", "routed-shared", "mlp", "all", "none"],
        Option(help="Which layers. auto is routed for a mixture, and all for a dense model."),
    ] = "auto",
    also: Annotated[
        list[str] | None, Option(metavar="NAMES", help="More layers, such as o_proj,q_b_proj.")
    ] = None,
    scales: Annotated[
        Literal["search", "modelopt"],
        Option(help="Search block scales for the least error, or write ModelOpt's own bytes."),
    ] = "search",
    unit_expert_scales: Annotated[
        bool,
        Option(
            "--unit-expert-scales",
            help="Routed experts get a global scale of 1, for transformers. Less accurate.",
        ),
    ] = False,
    format: Annotated[
        Literal["modelopt", "compressed-tensors"] | None,
        Option(help="By default that of the source's NVFP4 layers, or else modelopt."),
    ] = None,
    weight_only: Annotated[
        bool, Option("--weight-only", help="Declare 16-bit activations (compressed-tensors).")
    ] = False,
    data: OptionalCalibrationFiles = None,
    samples: Samples = CalibrationOptions.samples,
    length: Length = CalibrationOptions.length,
    held_out: HeldOut = 16,
    span: Annotated[
        int,
        Option(metavar="N", min=16, max=2**20, help="The most columns that are rounded together."),
    ] = 4096,
    shard_mb: Annotated[
        float, Option(metavar="MB", min=0.001, max=1e9, help="The size of a weight file.")
    ] = 5000,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in NVFP4. Run it again to finish one that was interrupted."""
    for flag in context.command.params:
        if flag.name in _NEEDING_DATA and not data and context.params[flag.name] != flag.default:
            raise nybble.Error(f"{flag.opts[0]} needs --data")
    if loading.adapter is not None:
        raise nybble.Error(
            "quantize takes no adapter: fold it in with `nybble merge` and quantize that, "
            "or give it to the commands that run the result"
        )
    with stage("Quantizing") as advance:
        summary = nybble.quantize(
            name,
            out,
            recipe=recipe,
            also=split_names(also),
            scales=scales,
            unit_expert_scales=unit_expert_scales,
            format=format,
            weight_only=weight_only,
            data=data or None,
            samples=samples,
            length=length,
            held_out=held_out,
            span=span,
            seed=seed,
            shard_bytes=round(shard_mb * 1e6),
            on_progress=advance,
            **loading.placement(),
        )
    if not as_json:
        del summary["engine_problems"]  # They have been shown as warnings.
    conclude(summary, as_json, quantize_plots(summary))
