"""What the jobs that write a checkpoint share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nybble._core import Error
from nybble.data.calibration import Calibration, CalibrationOptions, load_calibration
from nybble.data.rows import Data
from nybble.files import StrPath, find_checkpoint
from nybble.memory import Size, parse_size
from nybble.options import option, warn_of_idle

# Takes the name of a stage, how much of it is done, and its total.
OnStage = Callable[[str, int, int], None]


def begin(stage: str, on_stage: OnStage | None) -> Callable[[int, int], None]:
    """Announces a stage, and returns the function that takes its progress."""
    advance = partial(on_stage or (lambda *_: None), stage)
    advance(0, 1)
    return advance


def draw(
    name: StrPath, data: Data | Sequence[Data] | None, options: CalibrationOptions, more: int = 0
) -> Calibration:
    """It needs no weights, so a fault in the data can be found before they are fetched."""
    if data is None:
        warn_of_idle(options, "there is no --data", "samples", "max_length")
        return Calibration()
    return load_calibration(find_checkpoint(name, weights=False), data, options, held_out=more)


@dataclass(frozen=True, kw_only=True)
class CompressOptions(CalibrationOptions):
    held_out: int = option(16, "More sequences, kept apart to measure the result.", least=0)
    shard_size: Size = option("5GB", "The most that a weight file holds.")

    @property
    def shard_bytes(self) -> int:
        if not (size := parse_size(self.shard_size, "--shard-size")):
            raise Error(f"--shard-size takes a size above 0, not '{self.shard_size}'")
        return size
