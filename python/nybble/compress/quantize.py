"""Writes NVFP4 checkpoints."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from nybble import _core
from nybble.data.calibration import CalibrationOptions, load_calibration
from nybble.data.sets import Data
from nybble.files import StrPath, find_checkpoint, stamps
from nybble.memory import Size, parse_size
from nybble.ranks import Parallel
from nybble.reports.page import save_report, write_once
from nybble.reports.plots import Lines, Plot

_log = logging.getLogger("nybble")


def quantize(
    name: StrPath,
    out: StrPath,
    *,
    recipe: str = "auto",
    also: Sequence[str] = (),
    scales: str = "search",
    unit_expert_scales: bool = False,
    format: str | None = None,
    weight_only: bool = False,
    data: Data | Sequence[Data] | None = None,
    samples: int = CalibrationOptions.samples,
    length: int = CalibrationOptions.length,
    held_out: int = 16,
    span: int = 4096,
    seed: int = 0,
    device: str = "auto",
    precision: str = "bf16",
    threads: int = 0,
    latent_norm_eps: float | None = None,
    weight_memory: Size | None = None,
    shard_bytes: int = 5_000_000_000,
    on_progress: Callable[[int, int], None] | None = None,
    **parallel: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Writes an NVFP4 checkpoint to `out`, or finishes one, and returns a summary.

    With `data` it calibrates, and progress counts tokens times layers in place of bytes.
    The ranks of `parallel`, which is as for `Model`, divide the data.
    """
    source = find_checkpoint(name)
    running: dict[str, Any] = {
        "device": device,
        "precision": precision,
        "threads": threads,
        "latent_norm_eps": latent_norm_eps,
        "weight_memory": parse_size(weight_memory, "--weight-memory"),
        "on_progress": on_progress,
    }
    drawing = CalibrationOptions(samples=samples, length=length, seed=seed)
    drawn = None if data is None else load_calibration(source, data, drawing, held_out)
    settings: dict[str, Any] = {
        "recipe": recipe,
        "also": also,
        "scales": scales,
        "unit_expert_scales": unit_expert_scales,
        "format": format,
        "weight_only": weight_only,
        "shard_bytes": shard_bytes,
    }
    ranks = Parallel(**parallel)
    with ranks.team(device, precision, threads, has_data=bool(drawn)) as team:
        write = partial(
            _core.quantize,
            source,
            out,
            threads=threads,
            calibrator=_core.calibrator(drawn.sequences, span=span, **running, **team)
            if drawn
            else None,
            on_progress=None if drawn else on_progress,
            **settings,
        )
        calibration = drawn and (drawn.digest, span, precision, latent_norm_eps)
        summary = write_once(out, (stamps(source), settings, calibration), write)
    if drawn:
        summary["data"] = drawn.report()
        summary["unreached"] = sum(row["unreached"] for row in summary["inputs"])
        if drawn.held_out:
            _log.info("The checkpoint is whole. Comparing it with the source")
            summary["held_out"] = _core.compare_checkpoints(source, out, drawn.held_out, **running)
        elif held_out:
            _log.warning("the result was not compared with the source: no data was left over")
    if summary["widened_matrices"]:
        _log.info(
            "%d FP8 matrices that were not quantized are now BF16: engines load whatever an "
            "NVFP4 config ignores as 16-bit.",
            summary["widened_matrices"],
        )
    has_experts = any(part["role"] == "routed_expert" for part in summary["parts"])
    if summary["format"] == "compressed-tensors" and has_experts and not unit_expert_scales:
        _log.warning(
            "transformers 5.17 drops routed experts' global scales without a word; to load this "
            "model there, quantize it with --unit-expert-scales. SGLang and vLLM read them."
        )
    for problem in summary["engine_problems"]:
        _log.warning("In %s: %s", problem["engines"], problem["message"])
    return save_report(out, "nybble quantize", summary, quantize_plots(summary))


def quantize_plots(summary: Mapping[str, Any]) -> list[Plot]:
    errors = [(row["layer"], row["relative_error"]) for row in summary["layers"]]
    return [Lines("Error by layer", "layer", "relative error", {"weights": errors})]
