"""What training commands share: options, the step loop, and the run's folder."""

from nybble.run.journal import Metrics
from nybble.run.loop import (
    OWN_METRICS,
    OnStep,
    Progress,
    Run,
    continues_run,
    is_due,
    shuffled_batches,
)
from nybble.run.options import LearnerOptions, TrainOptions

__all__ = [
    "OWN_METRICS",
    "LearnerOptions",
    "Metrics",
    "OnStep",
    "Progress",
    "Run",
    "TrainOptions",
    "continues_run",
    "is_due",
    "shuffled_batches",
]
