"""Reinforcement learning with GRPO."""

import logging
import time
from collections.abc import Hashable
from dataclasses import dataclass, fields, is_dataclass
from os import PathLike

from nybble import _core
from nybble._core import Error
from nybble.files import StrPath
from nybble.model import Model
from nybble.rollout import Game, Task, mean_metrics, play
from nybble.run import Metrics, OnStep, Run, TrainOptions
from nybble.seeds import derive_seed, training_seeds

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RlOptions(TrainOptions):
    steps: int = 100
    learning_rate: float = 2e-5
    save_every: int = 10
    prompts: int = 4  # games a step
    samples: int = 16  # episodes of each game
    temperature: float = 1.0
    kl: float = 0.0  # towards the policy that the run started from
    entropy: float = 0.0
    thinking_tokens: int = 0
    max_length: int | None = None  # of a turn with its prompt; None is the model's context

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, "kl", "entropy", "thinking_tokens", "temperature")
        self._require(1, "steps", "prompts")
        self._require(2, "samples", "max_length")
        if self.temperature == 0:
            raise Error("--temperature must be above 0, or all samples of a game are the same")


def rl(
    model: Model,
    task: Task[Game],
    out: StrPath,
    options: RlOptions | None = None,
    *,
    on_step: OnStep | None = None,
) -> list[Metrics]:
    """Trains on a task, writes the run to `out` and returns its metrics.

    It starts from the model's adapter, if it has one, and leaves the model with the trained one.
    """
    options = options or RlOptions()
    if model.trainable and options.kl:
        raise Error("the KL term needs a frozen base, and this model trains every weight")
    run = Run(model, out, options, {"command": "rl", **_describe(task)})
    reference = None
    if options.kl and run.warm_start:
        reference = _core.Adapter.load(model.core, run.warm_start)
    loss = _core.PolicyLoss()
    loss.kl, loss.entropy = options.kl, options.entropy
    flat_steps = 0

    def take_step(step: int, rate: float) -> Metrics:
        nonlocal flat_steps
        began, size = time.perf_counter(), options.samples
        seeds = training_seeds(options.prompts, options.seed, start=(step - 1) * options.prompts)
        rollouts = play(
            model,
            task,
            [seed for seed in seeds for _ in range(size)],
            temperature=options.temperature,
            thinking_tokens=options.thinking_tokens,
            max_length=options.max_length,
            seed=derive_seed("rl", options.seed, step),
        )
        rollout_seconds = time.perf_counter() - began
        episodes = [rollout.episode for rollout in rollouts]
        groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        result = _core.PolicyBatch(
            run.trainer, groups, loss, temperature=options.temperature, reference=reference
        ).step(rate)
        flat_steps = flat_steps + 1 if result.flat_groups == options.prompts else 0
        if flat_steps.bit_count() == 1:  # After 1, 2, 4, ... such steps in a row.
            _log.warning(
                "Step %d: all samples of each game got the same reward (mean %.4g), so there is "
                "nothing to learn from. If the model always fails, warm-start it with sft and "
                "--adapter, or ease the task; if it always acts alike, raise --temperature; if it "
                "always succeeds, the task is solved.",
                step,
                result.reward,
            )
        figures = {
            "loss": result.loss,
            "logprob_gap": result.logprob_gap,
            "entropy": result.entropy,
            "kl": result.kl,
            "flat_groups": result.flat_groups,
            "tokens": result.tokens,
            "gradient_norm": result.gradient_norm,
            "rollout_seconds": round(rollout_seconds, 4),
        }
        means = mean_metrics(rollouts)
        if taken := means.keys() & {*figures, "step", "steps", "learning_rate", "seconds"}:
            raise Error(f"the game's metric {min(taken)!r} has the name of one of the run's own")
        return means | figures

    return run.train(options.steps, take_step, on_step)


def _describe(task: object) -> dict[str, object]:
    """The plain fields of a frozen dataclass, which a resumed run must share with the original."""
    if not is_dataclass(task) or not isinstance(task, Hashable):
        return {}
    values = {f"the task's {field.name}": getattr(task, field.name) for field in fields(task)}
    return {
        name: str(value) if isinstance(value, PathLike) else value
        for name, value in values.items()
        if isinstance(value, str | PathLike | int | float | None)
    }
