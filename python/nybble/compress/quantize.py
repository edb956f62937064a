"""Writes NVFP4 checkpoints."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from nybble import _core
from nybble._core import Error
from nybble.compress.jobs import CompressOptions, OnStage, begin, draw
from nybble.data.rows import Data
from nybble.files import StrPath, at_home, find_checkpoint, stamps
from nybble.options import changed, flag, option
from nybble.placement import Placement
from nybble.reports.page import save_report, write_once
from nybble.reports.plots import Lines, Plot

_WRITING = (
    "recipe",
    "also",
    "scales",
    "unit_expert_scales",
    "format",
    "weight_only",
    "shard_bytes",
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(CompressOptions):
    recipe: Literal["auto", "routed", "routed-shared", "mlp", "all", "none"] = option(
        "auto", "Which layers. auto is routed for a mixture, and all for a dense model."
    )
    also: Sequence[str] = option((), "More layers, such as o_proj,q_b_proj.")
    scales: Literal["search", "modelopt"] = option(
        "search", "Search block scales for the least error, or write ModelOpt's own bytes."
    )
    unit_expert_scales: bool = option(
        False, "Routed experts get a global scale of 1, for transformers. Less accurate."
    )
    format: Literal["modelopt", "compressed-tensors"] | None = option(
        None, "By default what --weight-only needs, that of the source's NVFP4, or modelopt."
    )
    weight_only: bool = option(False, "Declare 16-bit activations (compressed-tensors).")
    span: int = option(4096, "The most columns that are rounded together.", least=16)


def quantize(
    name: StrPath,
    out: StrPath,
    data: Data | Sequence[Data] | None = None,
    options: QuantizeOptions | None = None,
    *,
    on_stage: OnStage | None = None,
    **placement: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Writes an NVFP4 checkpoint to `out`, or finishes one, and returns a summary.

    With `data` it calibrates. `placement` is `Model`'s options, and its ranks divide the data.
    """
    options, out, place = options or QuantizeOptions(), at_home(out), Placement(**placement)
    if data is None and (idle := changed(options, "samples", "max_length", "held_out", "span")):
        raise Error(f"{flag(idle[0])} needs --data")
    settings = {setting: getattr(options, setting) for setting in _WRITING}
    drawn = None if data is None else draw(name, data, options, options.held_out)
    running, source = place.pass_arguments(), find_checkpoint(name)
    advance = begin("quantizing", on_stage)
    with place.team(place.device, place.precision, place.threads, has_data=bool(drawn)) as team:
        write = partial(_core.quantize, source, out, threads=place.threads, **settings)
        if drawn:
            calibrator = _core.calibrator(
                drawn.sequences, span=options.span, on_progress=advance, **running, **team
            )
            write = partial(write, calibrator=calibrator)
        else:
            write = partial(write, on_progress=advance)
        calibration = drawn and (drawn.digest, options.span, place.precision, place.latent_norm_eps)
        summary = write_once(out, (stamps(source), settings, calibration), write)
    if drawn:
        summary["data"] = drawn.report()
        summary["unreached"] = sum(row["unreached"] for row in summary["inputs"])
        if drawn.held_out:
            summary["held_out"] = _core.compare_checkpoints(
                source, out, drawn.held_out, on_progress=begin("comparing", on_stage), **running
            )
        elif options.held_out:
            _log.warning("the result was not compared with the source: no data was left over")
    if summary["widened_matrices"]:
        _log.info(
            "%d FP8 matrices that were not quantized are now BF16: engines load whatever an "
            "NVFP4 config ignores as 16-bit.",
            summary["widened_matrices"],
        )
    has_experts = any(part["role"] == "routed_expert" for part in summary["parts"])
    if summary["format"] == "compressed-tensors" and has_experts and not options.unit_expert_scales:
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
