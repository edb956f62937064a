"""The --activations flag of the commands that only run a model, and its report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nybble import Model
from nybble.cli.flags import Loading
from nybble.cli.output import note
from nybble.cli.start import check_scoring
from nybble.options import option


@dataclass(frozen=True, kw_only=True)
class Running(Loading):
    activations: Literal["bf16", "nvfp4"] = option(
        "bf16", "nvfp4 also rounds the inputs of NVFP4 layers, as W4A4 hardware does."
    )

    def load(self, name: str, data: Path | None = None) -> Model:
        check_scoring(name, self, data=data)
        return super().load(name)


def saturation_figures(model: Model) -> dict[str, Any]:
    """What a JSON result gains with NVFP4 activations."""
    layers = model.saturation()
    return {"saturation": layers} if layers else {}


def note_saturation(model: Model) -> None:
    layers = model.saturation()
    if not layers:
        return
    clipped = [layer for layer in layers if layer["saturated"]]
    note(
        f"NVFP4 activations saturated in {len(clipped)} of {len(layers)} layers",
        style="yellow" if clipped else None,
    )
    for layer in clipped:
        note(
            f"  {layer['module']}: {layer['saturated']:,} of {layer['blocks']:,} blocks "
            f"pass {layer['input_scale'] * 6 * 448:.4g}"
        )
