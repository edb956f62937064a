"""Training a multi-token prediction (MTP) layer, which drafts for speculative decoding."""

import math
import time
from dataclasses import dataclass

from nybble import _core
from nybble.data.rows import Data
from nybble.files import StrPath, at_home
from nybble.model import Model
from nybble.options import AT_ONCE, Options, option
from nybble.ranks import on_ranks
from nybble.run import Metrics, OnStep, TrainOptions, shuffled_batches
from nybble.seeds import derive_seed
from nybble.train.sft import load_and_count


@dataclass(frozen=True, kw_only=True)
class PredictionOptions(Options):
    steps: int | None = option(None, "Optimizer steps; by default one pass.", least=1)
    depth: int = option(3, "Of the chains that it learns to draft.", least=1)
    batch_size: int = option(8, "Sequences a step.", least=1, below=AT_ONCE)
    max_length: int = option(2048, "The most tokens in a sequence.", least=3)
    learning_rate: float = option(1e-3, "The peak, after a tenth of the steps.", least=0)
    batch_tokens: int = option(4096, "Tokens in one forward pass.", least=1)
    seed: int = 0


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
    options, out = options or PredictionOptions(), at_home(out)
    dataset = load_and_count(model, data, options.max_length)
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
        batch_at = shuffled_batches(dataset.examples, options.batch_size, options.seed)
        for step in range(1, steps + 1):
            began = time.perf_counter()
            result = trainer.step(batch_at(step), schedule.rate_at(step, steps))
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
