"""What the jobs that write a checkpoint share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nybble._core import Error
from nybble.data.calibration import CalibrationOptions
from nybble.memory import Size, parse_size
from nybble.options import option

# Takes the name of a stage, how much of it is done, and its total.
OnStage = Callable[[str, int, int], None]


def begin(stage: str, on_stage: OnStage | None) -> Callable[[int, int], None]:
    """Announces a stage, and returns the function that takes its progress."""
    advance = partial(on_stage or (lambda *_: None), stage)
    advance(0, 1)
    return advance


@dataclass(frozen=True, kw_only=True)
class CompressOptions(CalibrationOptions):
    held_out: int = option(16, "More sequences, kept apart to measure the result.", least=0)
    shard_size: Size = option("5GB", "The most that a weight file holds.")

    @property
    def shard_bytes(self) -> int:
        if not (size := parse_size(self.shard_size, "--shard-size")):
            raise Error(f"--shard-size takes a size above 0, not '{self.shard_size}'")
        return size
