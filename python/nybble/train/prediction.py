"""Training a multi-token prediction (MTP) layer, which drafts for speculative decoding."""

import logging
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

from nybble import _core
from nybble._core import Error
from nybble.data.sets import Data, describe, load_dataset
from nybble.files import StrPath
from nybble.model import Model
from nybble.ranks import on_ranks
from nybble.run import Metrics, OnStep, TrainOptions
from nybble.seeds import derive_seed

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    steps: int | None = None  # None is one pass over the data
    depth: int = 3  # of the chains that it learns to draft
    batch_size: int = 8  # sequences a step
    max_length: int = 2048
    learning_rate: float = 1e-3  # reached after a tenth of the steps; then it decays as a cosine
    batch_tokens: int = 4096  # in one forward pass
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"steps": 1, "depth": 1, "batch_size": 1, "max_length": 3, "batch_tokens": 1}
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None and not bound <= value < 2**31:
                raise Error(f"{name} must be from {bound} to 2^31, not {value}")


def train_prediction_layer(
    model: Model,
    data: Data,
    out: StrPath,
    options: PredictionOptions | None = None,
    *,
    on_step: OnStep | None = None,
) -> list[Metrics]:
    """Trains the checkpoint's MTP layer, or a new one, and writes a copy with it to `out`.

    The trunk is frozen, and runs with the model's adapter, which the copy does not include.
    """
    options = options or PredictionOptions()
    dataset = load_dataset(model, data, options.max_length)
    level = logging.WARNING if dataset.truncated or dataset.skipped else logging.INFO
    _log.log(level, "%s: %s", describe(data), dataset)
    steps = options.steps or math.ceil(len(dataset.examples) / options.batch_size)
    schedule = TrainOptions(
        learning_rate=options.learning_rate, warmup_steps=steps // 10, decay="cosine"
    )
    trainer = on_ranks(_core.PredictionTrainer)(
        model.core,
        adapter=model.adapter,
        depth=options.depth,
        batch_tokens=options.batch_tokens,
        seed=derive_seed("prediction layer", options.seed),
    )
    history: list[Metrics] = []

    def train() -> None:
        examples = _shuffled_epochs(dataset.examples, options.seed)
        for step in range(1, steps + 1):
            began = time.perf_counter()
            batch = list(islice(examples, options.batch_size))
            result = trainer.step(batch, schedule.rate_at(step, steps))
            history.append(
                {
                    "step": step,
                    "steps": steps,
                    "loss": result.loss,
                    "tokens": result.tokens,
                    "gradient_norm": result.gradient_norm,
                    "seconds": time.perf_counter() - began,
                }
            )
            if on_step:
                on_step(history[-1])

    trainer.write_after(train, out)
    return history


def _shuffled_epochs(examples: list[_core.Example], seed: int) -> Iterator[_core.Example]:
    for epoch in count():
        yield from random.Random(derive_seed("order", seed, epoch)).sample(examples, len(examples))
