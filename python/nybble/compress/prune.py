"""Removes the routed experts that matter least."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble import _core
from nybble._core import Error
from nybble.data.calibration import Calibration, CalibrationOptions, load_calibration
from nybble.data.sets import Data
from nybble.files import StrPath, find_checkpoint, read_object
from nybble.memory import Size, parse_size
from nybble.ranks import Parallel
from nybble.reports.page import save_report
from nybble.reports.plots import Bars, Heatmap, Lines, Plot
from nybble.seeds import derive_seed

STATISTICS_FILE = "nybble-expert-statistics.json"
RECORD_FILE = "pruning.json"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PruneOptions(CalibrationOptions):
    method: str = "reap"  # or frequency, or random
    statistics: StrPath | None = None  # an earlier run's output, to use in place of measuring
    held_out: int = 16  # further sequences, on which the result is compared with the source
    batch_tokens: int = 4096
    shard_bytes: int = 5_000_000_000


def prune(
    name: StrPath,
    out: StrPath,
    keep: int,
    data: Data | Sequence[Data] | None = None,
    options: PruneOptions | None = None,
    *,
    device: str = "auto",
    precision: str = "bf16",
    threads: int = 0,
    latent_norm_eps: float | None = None,
    weight_memory: Size | None = None,
    on_progress: Callable[[str, int, int], None] | None = None,
    **parallel: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Writes a copy with `keep` experts a layer to `out`, or finishes one, and returns a summary.

    `on_progress` is told the stage (measuring, writing, comparing), what is done and the total.
    The ranks of `parallel`, which is as for `Model`, divide the data.
    """
    options = options or PruneOptions()
    if not isinstance(keep, int) or not 0 < keep < 2**31:
        raise Error(f"keep is the number of experts that each layer keeps, and cannot be {keep!r}")
    source = find_checkpoint(name)
    drawn = (
        Calibration() if data is None else load_calibration(source, data, options, options.held_out)
    )
    ranks = Parallel(**parallel)
    with ranks.team(device, precision, threads, has_data=bool(drawn.sequences)) as team:
        report = _core.prune(
            source,
            out,
            keep=keep,
            method=options.method,
            seed=derive_seed("prune", options.seed),
            sequences=drawn.sequences,
            statistics=options.statistics,
            held_out=drawn.held_out,
            device=device,
            precision=precision,
            threads=threads,
            latent_norm_eps=latent_norm_eps,
            weight_memory=parse_size(weight_memory, "--weight-memory"),
            batch_tokens=options.batch_tokens,
            shard_bytes=options.shard_bytes,
            on_progress=on_progress,
            **team,
        )
    summary = json.loads(report) | {"data": drawn.report()}
    if options.held_out and not drawn.held_out:
        cause = "no --data was given" if data is None else "the data has nothing to spare"
        summary["warnings"].append(f"the result was not compared with the source: {cause}")
    if unreached := sum(layer["unreached"] for layer in summary["layers"]):
        summary["warnings"].append(
            f"no token reached {unreached} experts, which therefore rank last; "
            "more data, or more varied, may show a use for them"
        )
    for warning in summary["warnings"]:
        _log.warning(warning)
    return save_report(out, "nybble prune", summary, prune_plots(Path(out), summary))


def prune_plots(folder: Path, summary: Mapping[str, Any]) -> list[Plot]:
    """The plots of a pruned model's report."""
    plots: list[Plot] = []
    if held_out := summary.get("held_out"):
        stages = {stage: held_out[f"perplexity_{stage}"] for stage in ("before", "after")}
        plots.append(Bars("Held-out perplexity", stages))
    if layers := read_object(folder / STATISTICS_FILE).get("layers"):
        saliency = {str(layer["layer"]): layer["saliency"] for layer in layers}
        kept = read_object(folder / RECORD_FILE)["kept"]
        everyone = set(range(summary["source_experts"]))
        removed = {layer: everyone.difference(experts) for layer, experts in kept.items()}
        title = "Saliency, with the removed experts marked"
        plots.append(Heatmap(title, "expert", "layer", saliency, marked=removed))
        shares = {
            name: [(layer["layer"], layer[f"{name}_kept"]) for layer in summary["layers"]]
            for name in ("saliency", "routes")
        }
        plots.append(Lines("Share kept by layer", "layer", "share", shares))
    return plots
