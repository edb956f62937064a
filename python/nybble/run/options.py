"""The options that all training shares."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from nybble import _core
from nybble.files import StrPath
from nybble.options import Options, option, warn_of_idle
from nybble.ranks import on_ranks
from nybble.seeds import derive_seed

Decay = Literal["constant", "linear", "cosine"]
OptimizerState = Literal["f32", "bf16", "host"]

_NEW_ADAPTER = ("rank", "alpha", "targets", "rslora", "shared_outer")


@dataclass(frozen=True, kw_only=True)
class LearnerOptions(Options):
    """The adapter and its optimizer. A warm start ignores the first five."""

    rank: int = option(16, "Of a new adapter.", least=1)
    alpha: float = option(32.0, "Of a new adapter, whose scale is alpha / rank.", least=0)
    targets: Sequence[str] = option(
        (),
        "Layers of a new adapter, with commas: attention, mlp (with experts), experts or names "
        "such as o_proj. By default attention,mlp.",
    )
    rslora: bool = option(False, "Scale a new adapter by alpha / sqrt(rank).")
    shared_outer: bool = option(False, "A layer's experts share a new adapter's outer factors.")
    beta1: float = option(0.9, "AdamW's first-moment decay.", least=0, below=1)
    beta2: float = option(0.999, "AdamW's second-moment decay.", least=0, below=1)
    adam_epsilon: float = option(1e-8, "Added to the root of AdamW's second moment.", above=0)
    weight_decay: float = option(0.0, "AdamW's weight decay.", least=0)
    max_gradient_norm: float = option(1.0, "Clip gradients to this norm; 0 does not clip.", least=0)
    optimizer_state: OptimizerState = option(
        "f32", "Where AdamW's moments are kept: bf16 halves them, and host is the CPU's memory."
    )
    batch_tokens: int = option(4096, "Tokens in one forward pass; fewer save memory.", least=1)
    recompute: bool = option(True, "Recompute activations in the backward pass, to save memory.")
    seed: int = option(0, "Fixes everything random.")

    def make_adapter(self, model: _core.Model, start: StrPath | None) -> _core.Adapter:
        """A trainable one: a copy of `start`, or else new."""
        if start is not None:
            return on_ranks(_core.Adapter.load)(model, start, trainable=True)
        shape = {name: getattr(self, name) for name in _NEW_ADAPTER}
        return on_ranks(_core.Adapter.create)(
            model, seed=derive_seed("adapter", self.seed), **shape
        )

    def warn_of_unused_shape(self, why: str = "a warm start keeps its adapter's shape") -> None:
        warn_of_idle(self, why, *_NEW_ADAPTER)

    def make_trainer(
        self,
        model: _core.Model,
        adapter: _core.Adapter | None,
        parameters: _core.Parameters | None = None,
    ) -> _core.Trainer:
        return on_ranks(_core.Trainer)(
            model,
            adapter,
            parameters=parameters,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.adam_epsilon,
            weight_decay=self.weight_decay,
            max_gradient_norm=self.max_gradient_norm,
            batch_tokens=self.batch_tokens,
            recompute=self.recompute,
            optimizer_state=self.optimizer_state,
            skip_non_finite=True,
        )


@dataclass(frozen=True, kw_only=True)
class TrainOptions(LearnerOptions):
    learning_rate: float = option(2e-4, "AdamW's peak rate.", least=0)
    warmup_steps: int = option(0, "Steps over which the rate rises to its peak.", least=0)
    decay: Decay = option("constant", "How the rate falls after warm-up.")
    max_skipped: int = option(10, "Stop after this many non-finite gradients in a row.", least=1)
    eval_every: int = option(50, "Steps between evaluations; 0 is the first and last.", least=0)
    save_every: int = option(50, "Steps between checkpoints; 0 saves only at the end.", least=0)
    keep_best: bool = option(True, "Keep the adapter of the best reward or held-out loss in best/.")
    tensorboard: bool = option(False, "Also write the metrics to tensorboard/.")
    resume: bool = option(False, "Continue the run in --out from its last checkpoint.")
    # No option, but all that the command line was given, for the run to save.
    flags: Mapping[str, object] | None = field(default=None, repr=False, compare=False)

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 1. Decay would reach 0 after the last."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factors[self.decay]

    def values(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "flags"}


def as_toml(values: Mapping[str, object]) -> str:
    """Numbers, strings, paths and lists of them. TOML has no None, so those are left out."""
    return "".join(f"{name} = {_toml(v)}\n" for name, v in values.items() if v is not None)


def _toml(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(float(value))
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
