"""Supervised fine-tuning."""

import logging
import math
from dataclasses import dataclass

from nybble.data import Data, Dataset, describe, load_dataset
from nybble.files import StrPath
from nybble.model import Model
from nybble.run import Metrics, OnStep, Run, TrainOptions, is_due, shuffled_batches

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SftOptions(TrainOptions):
    steps: int | None = None  # None is one pass over the data
    batch_size: int = 8  # sequences a step
    max_length: int = 2048
    eval_every: int = 50  # 0 evaluates only at the start and the end

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, "eval_every")
        self._require(1, "steps", "batch_size")
        self._require(2, "max_length")


def sft(
    model: Model,
    data: Data,
    out: StrPath,
    options: SftOptions | None = None,
    *,
    eval_data: Data | None = None,
    on_step: OnStep | None = None,
) -> list[Metrics]:
    """Trains on a JSONL file or on rows, writes the run to `out` and returns its metrics.

    It starts from the model's adapter, if it has one, and leaves the model with the trained one.
    """
    options = options or SftOptions()
    dataset = _load(model, data, options.max_length)
    held_out = [] if eval_data is None else _load(model, eval_data, options.max_length).examples
    steps = options.steps or math.ceil(len(dataset.examples) / options.batch_size)
    batch_at = shuffled_batches(dataset.examples, options.batch_size, options.seed)
    run = Run(model, out, options, {"command": "sft", "data_digest": dataset.digest})

    def take_step(step: int, rate: float) -> Metrics:
        before = {}
        if held_out and step == 1:
            before["initial_eval_loss"] = run.trainer.sft_loss(held_out)
        result = run.trainer.sft_step(batch_at(step), rate)
        line = {"loss": result.loss, "tokens": result.tokens, "gradient_norm": result.gradient_norm}
        if held_out and is_due(step, options.eval_every, steps):
            line["eval_loss"] = run.trainer.sft_loss(held_out)
        return line | before

    return run.train(steps, take_step, on_step)


def _load(model: Model, data: Data, max_length: int) -> Dataset:
    dataset = load_dataset(model, data, max_length)
    level = logging.WARNING if dataset.truncated or dataset.skipped else logging.INFO
    _log.log(level, "%s: %s", describe(data), dataset)
    return dataset
