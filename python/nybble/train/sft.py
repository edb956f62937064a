"""Supervised fine-tuning."""

import logging
import math
import time
from dataclasses import dataclass

from nybble import _core
from nybble._core import Error
from nybble.data.rows import Data, describe
from nybble.data.sets import Dataset, Tokenizing, load_dataset
from nybble.files import StrPath
from nybble.model import Model
from nybble.options import AT_ONCE, option, warn_of_idle
from nybble.run import Metrics, OnStep, Run, TrainOptions, is_due, shuffled_batches
from nybble.seeds import derive_seed

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SftOptions(TrainOptions):
    steps: int | None = option(None, "Optimizer steps; by default those of --epochs.", least=1)
    epochs: float = option(1.0, "Passes over the data, without --steps.", above=0)
    batch_size: int = option(8, "Sequences a step.", least=1, below=AT_ONCE)
    max_length: int = option(2048, "The most tokens in a sequence.", least=2)
    eval_split: float = option(0.0, "The fraction of --data to hold out.", least=0, below=1)

    def steps_over(self, sequences: int) -> int:
        return self.steps or math.ceil(self.epochs * sequences / self.batch_size)


def sft(
    model: Model,
    data: Data,
    out: StrPath,
    options: SftOptions | None = None,
    *,
    eval_data: Data | None = None,
    on_step: OnStep | None = None,
) -> list[Metrics]:
    """Trains on a file or on rows, writes the run to `out` and returns its metrics.

    It starts from the model's adapter, if it has one, and leaves the model with the trained one.
    """
    options = options or SftOptions()
    if eval_data is not None and options.eval_split:
        raise Error("give --eval-data or --eval-split, not both")
    dataset = load_and_count(model, data, options.max_length)
    examples, held_out = _split(dataset, options.eval_split)
    identity = {"command": "sft", "data_digest": dataset.digest}
    if eval_data is not None:
        given = load_and_count(model, eval_data, options.max_length)
        held_out, identity["eval_data_digest"] = given.examples, given.digest
    if options.steps:
        warn_of_idle(options, "--steps is given, perhaps by --config", "epochs")
    if not held_out:
        warn_of_idle(options, "there is no --eval-data or --eval-split", "eval_every")
    steps = options.steps_over(len(examples))
    batch_at = shuffled_batches(examples, options.batch_size, options.seed)
    run = Run(model, out, options, identity)

    def evaluate(line: Metrics, *, before: bool = False) -> None:
        began, name = time.perf_counter(), "initial_eval_loss" if before else "eval_loss"
        line[name] = run.trainer.sft_loss(held_out)
        run.evaluated("eval_loss", line[name], before=before)
        line["eval_seconds"] = round(line.get("eval_seconds", 0) + time.perf_counter() - began, 4)

    def take_step(step: int, rate: float) -> Metrics:
        line: Metrics = {}
        if held_out and step == 1:
            evaluate(line, before=True)
        began = time.perf_counter()
        result = run.trainer.sft_step(batch_at(step), rate)
        line |= {"loss": result.loss, "tokens": result.tokens}
        line["gradient_norm"] = result.gradient_norm
        line["update_seconds"] = round(time.perf_counter() - began, 4)
        if held_out and is_due(step, options.eval_every, steps):
            evaluate(line)
        return line

    return run.train(steps, take_step, on_step)


def longest_trained(model: Tokenizing, data: Data, options: SftOptions) -> int:
    """The tokens of the longest sequence that a new run's steps reach."""
    dataset = load_dataset(model, data, options.max_length)
    lengths = dict(zip(map(id, dataset.examples), dataset.lengths, strict=True))
    examples, _ = _split(dataset, options.eval_split)
    steps = min(options.steps_over(len(examples)), math.ceil(len(examples) / options.batch_size))
    batch_at = shuffled_batches(examples, options.batch_size, options.seed)
    return max(lengths[id(example)] for step in range(steps) for example in batch_at(step + 1))


def _split(dataset: Dataset, fraction: float) -> tuple[list[_core.Example], list[_core.Example]]:
    """Holds out whole rows, the same for any seed. Of one long text, it holds out the end."""
    if not fraction:
        return dataset.examples, []
    origins = dataset.origins
    if origins[0] == origins[-1]:
        origins = list(range(len(origins)))
        order = origins[::-1]
    else:
        order = sorted(set(origins), key=lambda row: derive_seed("held out", row))
    chosen = set(order[: max(round(fraction * len(order)), 1)])
    if len(chosen) == len(order):
        raise Error(f"--eval-split {fraction} leaves nothing to train on")
    pairs = list(zip(dataset.examples, origins, strict=True))
    held_out = [example for example, origin in pairs if origin in chosen]
    _log.info("Holding out %d of %d sequences", len(held_out), len(pairs))
    return [example for example, origin in pairs if origin not in chosen], held_out


def load_and_count(model: Model, data: Data, max_length: int) -> Dataset:
    dataset = load_dataset(model, data, max_length)
    level = logging.WARNING if dataset.truncated or dataset.skipped else logging.INFO
    _log.log(level, "%s: %s", describe(data), dataset)
    return dataset
