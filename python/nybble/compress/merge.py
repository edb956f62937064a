"""Folds an adapter into a checkpoint, and measures how much of it is left."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from nybble import _core
from nybble.compress.inspection import inspect
from nybble.compress.jobs import OnStage, begin, draw
from nybble.data.calibration import CalibrationOptions
from nybble.data.rows import Data
from nybble.files import StrPath, at_home, find_adapter, find_checkpoint, stamps
from nybble.memory import runs_of_rows
from nybble.options import option
from nybble.placement import Placement
from nybble.ranks import on_ranks
from nybble.reports.page import save_report, write_once
from nybble.reports.plots import Bars, Lines, Plot

# KL grows as the square of a distance, so this is half of the way back to the base.
_MOST_KL_RATIO = 0.25
_COMPARED_AT_ONCE = 8
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MergeOptions(CalibrationOptions):
    rounding: Literal["auto", "nearest", "preserving"] = option(
        "auto", "auto preserves the update in NVFP4 and FP8, and rounds others to nearest."
    )
    dequantize: bool = option(False, "Write every quantized weight in BF16.")
    samples: int = 32
    max_length: int = 512


def merge(
    name: StrPath,
    adapter: StrPath,
    out: StrPath,
    data: Data | Sequence[Data] | None = None,
    options: MergeOptions | None = None,
    *,
    on_stage: OnStage | None = None,
    **placement: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Writes the model `name` with `adapter` folded in to `out`, and returns a report.

    On `data`, it compares the result with the unmerged adapter. `placement` is `Model`'s options.
    """
    options, out, place = options or MergeOptions(), at_home(out), Placement(**placement)
    drawn = draw(name, data, options)
    lora, source = find_adapter(adapter), find_checkpoint(name)
    settings: dict[str, Any] = {"rounding": options.rounding, "dequantize": options.dequantize}
    write = partial(_core.merge, source, lora, out, threads=place.threads, **settings)
    job = (stamps(source), stamps(lora), settings)
    report = write_once(out, job, partial(write, on_progress=begin("merging", on_stage)))
    if drawn.sequences:
        advance = begin("comparing", on_stage)
        figures = _compare(place.for_two(), source, lora, out, drawn.sequences, advance)
        report = figures | report
        report["data"] = drawn.report()
        merged, base = report["merged"]["kl"], report["base"]["kl"]
        if merged > _MOST_KL_RATIO * base:
            report["warnings"].append(
                f"The merged model is at a KL of {merged:.3g} from the unmerged adapter, and the "
                f"base is at {base:.3g}: rounding has changed much of what the adapter does."
            )
    problems = inspect(source).get("engine_problems", ()) if options.dequantize else ()
    if any(problem["kind"] == "own_names" for problem in problems):
        report["warnings"].append(
            "The experts are still stored one by one, and transformers would leave them out. "
            "For other programs, merge into the model as it was before quantizing."
        )
    for warning in report["warnings"]:
        _log.warning("%s", warning)
    return save_report(out, "nybble merge", report, merge_plots(report))


def merge_plots(report: Mapping[str, Any]) -> list[Plot]:
    layers = [row for row in report["layers"] if isinstance(row["layer"], int)]
    series = {key: [(row["layer"], row[key]) for row in layers] for key in ("survived", "noise")}
    plots: list[Plot] = [Lines("By layer", "layer", "fraction of the update", series)]
    if "merged" in report:
        distances = {name: report[name]["kl"] for name in ("base", "merged")}
        plots.append(Bars("KL from the unmerged adapter", distances))
    return plots


def _compare(
    place: Placement,
    source: Path,
    lora: Path,
    out: Path,
    sequences: list[list[int]],
    advance: Callable[[int, int], None],
) -> dict[str, dict[str, float]]:
    """How far the result, and for scale the base, lie from the base with its adapter."""
    base = place.load_core(source)
    adapter = on_ranks(_core.Adapter.load)(base, lora)
    models = {"merged": place.load_beside(out, base).model, "base": base}
    parts: dict[str, list[_core.Divergences]] = {name: [] for name in models}
    for start, end in runs_of_rows(base, sequences, _COMPARED_AT_ONCE):
        advance(start, len(sequences))
        rows = sequences[start:end]
        for name, model in models.items():
            parts[name] += on_ranks(_core.divergences)(base, model, rows, reference_adapter=adapter)
    figures = {name: _core.summarize_divergences(parts[name]) for name in models}
    unmerged = {"loss": figures["base"]["reference_loss"], "tokens": figures["base"]["tokens"]}
    return {"unmerged": unmerged} | {
        name: {key: figures[name][key] for key in ("kl", "top1_agreement", "loss")}
        for name in models
    }
