"""Removes the routed experts that matter least."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nybble import _core
from nybble._core import Error
from nybble.compress.jobs import CompressOptions, OnStage, draw
from nybble.data.rows import Data
from nybble.files import StrPath, at_home, find_checkpoint, read_object
from nybble.options import option
from nybble.placement import Placement
from nybble.reports.page import save_report
from nybble.reports.plots import Bars, Heatmap, Lines, Plot
from nybble.seeds import derive_seed

STATISTICS_FILE = "nybble-expert-statistics.json"
RECORD_FILE = "pruning.json"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PruneOptions(CompressOptions):
    method: Literal["reap", "frequency", "random"] = option("reap", "What experts are ranked by.")
    statistics: StrPath | None = option(None, "An earlier run's output, in place of measuring.")
    batch_tokens: int = option(4096, "Tokens run at once; fewer save memory.", least=1)


def prune(
    name: StrPath,
    out: StrPath,
    keep: int,
    data: Data | Sequence[Data] | None = None,
    options: PruneOptions | None = None,
    *,
    on_stage: OnStage | None = None,
    **placement: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Writes a copy with `keep` experts a layer to `out`, or finishes one, and returns a summary.

    `placement` is `Model`'s options, and its ranks divide the data.
    """
    options, out, place = options or PruneOptions(), at_home(out), Placement(**placement)
    if not isinstance(keep, int) or not 0 < keep < 2**31:
        raise Error(f"keep is the number of experts that each layer keeps, and cannot be {keep!r}")
    drawn = draw(name, data, options, options.held_out)
    source, has_data = find_checkpoint(name), bool(drawn.sequences)
    with place.team(place.device, place.precision, place.threads, has_data=has_data) as team:
        report = _core.prune(
            source,
            out,
            keep=keep,
            method=options.method,
            seed=derive_seed("prune", options.seed),
            sequences=drawn.sequences,
            statistics=at_home(options.statistics) if options.statistics else None,
            held_out=drawn.held_out,
            batch_tokens=options.batch_tokens,
            shard_bytes=options.shard_bytes,
            on_progress=on_stage,
            **place.pass_arguments(),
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
    return save_report(out, "nybble prune", summary, prune_plots(out, summary))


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
