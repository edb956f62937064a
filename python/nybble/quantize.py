"""Writes NVFP4 checkpoints."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nybble import _core
from nybble.files import StrPath, find_checkpoint
from nybble.plots import Lines, Plot
from nybble.report import save_report

_log = logging.getLogger("nybble")


def quantize(
    name: StrPath,
    out: StrPath,
    *,
    recipe: str = "auto",
    also: Sequence[str] = (),
    scales: str = "search",
    format: str | None = None,
    weight_only: bool = False,
    threads: int = 0,
    shard_bytes: int = 5_000_000_000,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Writes an NVFP4 checkpoint to `out`, or finishes one, and returns a summary."""
    report = _core.quantize(
        find_checkpoint(name),
        out,
        recipe=recipe,
        also=also,
        scales=scales,
        format=format,
        weight_only=weight_only,
        threads=threads,
        shard_bytes=shard_bytes,
        on_progress=on_progress,
    )
    summary = json.loads(report)
    if summary["widened_matrices"]:
        _log.info(
            "%d FP8 matrices that were not quantized are now BF16: engines load whatever an "
            "NVFP4 config ignores as 16-bit.",
            summary["widened_matrices"],
        )
    for problem in summary["engine_problems"]:
        _log.warning("In %s: %s", problem["engines"], problem["message"])
    return save_report(out, "nybble quantize", summary, quantize_plots(summary))


def quantize_plots(summary: Mapping[str, Any]) -> list[Plot]:
    errors = [(row["layer"], row["relative_error"]) for row in summary["layers"]]
    return [Lines("Error by layer", "layer", "relative error", {"weights": errors})]
