"""The quantize, prune and merge commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

import nybble
from nybble import Error, MergeOptions, PruneOptions, QuantizeOptions
from nybble.cli.ending import conclude
from nybble.cli.flags import Json, Loading, Name, with_option_flags
from nybble.cli.stages import stages
from nybble.cli.start import check_pass, check_scoring
from nybble.compress.merge import merge_plots
from nybble.compress.prune import prune_plots
from nybble.compress.quantize import quantize_plots
from nybble.placement import SWEEP_FLAGS

_Out = Annotated[Path, Option(metavar="DIR", help="Where to write the checkpoint.")]
_Files = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE", help="Rows or text to measure on. Repeat it for equal shares of several."
    ),
]


@with_option_flags(without=SWEEP_FLAGS)
def quantize(
    name: Name,
    out: _Out,
    *,
    data: _Files = None,
    options: QuantizeOptions,
    loading: Loading,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in NVFP4. Run it again to finish one that was interrupted."""
    if loading.adapter is not None:
        raise Error(
            "quantize takes no adapter: fold it in with `nybble merge` and quantize that, "
            "or give it to the commands that run the result"
        )
    if data:
        check_pass(name, loading)
    with stages() as on_stage:
        summary = nybble.quantize(
            name, out, data or None, options, on_stage=on_stage, **loading.placement()
        )
    conclude(summary, as_json, quantize_plots(summary))


@with_option_flags(without=SWEEP_FLAGS)
def prune(
    name: Name,
    out: _Out,
    keep: Annotated[int, Option(metavar="N", help="Routed experts to keep in each layer.")],
    *,
    data: _Files = None,
    options: PruneOptions,
    loading: Loading,
    as_json: Json = False,
) -> None:
    """Remove the experts that matter least. Run it again to finish an interrupted run."""
    if loading.adapter is not None:
        raise Error(
            "pruning renumbers the experts, so an adapter would not fit the result: "
            "fold it in with `nybble merge`, and prune that"
        )
    if data:
        check_pass(name, loading)
    with stages() as on_stage:
        summary = nybble.prune(
            name, out, keep, data or None, options, on_stage=on_stage, **loading.placement()
        )
    conclude(summary, as_json, prune_plots(out, summary))


@with_option_flags(without=("adapter", "offload"))
def merge(
    name: Name,
    adapter: Annotated[str, Option(metavar="DIR", help="A PEFT LoRA folder, or a run's folder.")],
    out: _Out,
    *,
    data: _Files = None,
    options: MergeOptions,
    loading: Loading,
    as_json: Json = False,
) -> None:
    """Fold an adapter into a checkpoint. Run it again to finish one that was interrupted."""
    if data:
        check_scoring(name, loading, options.max_length)
    with stages() as on_stage:
        report = nybble.merge(
            name, adapter, out, data or None, options, on_stage=on_stage, **loading.placement()
        )
    conclude(report, as_json, merge_plots(report))
