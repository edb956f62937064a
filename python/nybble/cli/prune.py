"""The prune command."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import nybble
from nybble.cli.calibration import HeldOut, Length, OptionalCalibrationFiles, Samples
from nybble.cli.ending import conclude
from nybble.cli.flags import SWEEP_FLAGS, Json, Loading, Name, Seed, with_option_flags
from nybble.cli.stages import stage
from nybble.compress.prune import PruneOptions, prune_plots

_STAGES = {
    "measuring": "Measuring the experts",
    "writing": "Writing the checkpoint",
    "comparing": "Comparing it with the source",
}


@with_option_flags(without=("activations", *SWEEP_FLAGS))
def prune(
    name: Name,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the checkpoint.")],
    keep: Annotated[int, Option(metavar="N", help="Routed experts to keep in each layer.")],
    *,
    data: OptionalCalibrationFiles = None,
    method: Annotated[
        Literal["reap", "frequency", "random"], Option(help="What experts are ranked by.")
    ] = "reap",
    statistics: Annotated[
        Path | None,
        Option(metavar="DIR", help="An earlier run's output, whose measurements are used again."),
    ] = None,
    samples: Samples = PruneOptions.samples,
    length: Length = PruneOptions.length,
    held_out: HeldOut = PruneOptions.held_out,
    batch_tokens: Annotated[
        int, Option(metavar="N", min=1, max=2**30, help="Tokens run at once; fewer save memory.")
    ] = PruneOptions.batch_tokens,
    shard_mb: Annotated[
        float, Option(metavar="MB", min=0.001, max=1e9, help="The size of a weight file.")
    ] = PruneOptions.shard_bytes / 1e6,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Remove the experts that matter least. Run it again to finish an interrupted run."""
    if loading.adapter is not None:
        raise nybble.Error(
            "pruning renumbers the experts, so an adapter would not fit the result: "
            "fold it in with `nybble merge`, and prune that"
        )
    options = PruneOptions(
        method=method,
        statistics=statistics,
        samples=samples,
        length=length,
        held_out=held_out,
        batch_tokens=batch_tokens,
        shard_bytes=round(shard_mb * 1e6),
        seed=seed,
    )
    with _bar_for_each_stage() as on_progress:
        summary = nybble.prune(
            name,
            out,
            keep,
            data or None,
            options,
            on_progress=on_progress,
            **loading.placement(),
        )
    if not as_json:
        del summary["warnings"]  # They have been shown.
    conclude(summary, as_json, prune_plots(out, summary))


@contextmanager
def _bar_for_each_stage() -> Iterator[Callable[[str, int, int], None]]:
    with ExitStack() as shown:

        @cache
        def bar(name: str) -> Callable[[int, int], None]:
            shown.close()
            return shown.enter_context(stage(_STAGES[name]))

        yield lambda name, done, total: bar(name)(done, total)
