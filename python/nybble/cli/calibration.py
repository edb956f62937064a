"""Flags of the commands that draw calibration data."""

from pathlib import Path
from typing import Annotated

from typer import Option

_FILES = Option(
    metavar="FILE", help="Rows or text to calibrate on. Repeat it for equal shares of several."
)

CalibrationFiles = Annotated[list[Path], _FILES]
OptionalCalibrationFiles = Annotated[list[Path] | None, _FILES]
Samples = Annotated[int, Option(metavar="N", min=1, help="Sequences to draw from the data.")]
Length = Annotated[int, Option(metavar="N", min=2, help="The most tokens in a sequence.")]
HeldOut = Annotated[
    int, Option(metavar="N", min=0, help="More sequences, kept apart to measure the result.")
]
