"""The options that all training shares."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from nybble import _core
from nybble._core import Error
from nybble.files import StrPath
from nybble.ranks import on_ranks
from nybble.seeds import derive_seed

Decay = Literal["constant", "linear", "cosine"]
OptimizerState = Literal["f32", "bf16", "host"]

_NEW_ADAPTER = ("rank", "alpha", "targets", "rslora", "shared_outer")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LearnerOptions:
    """The adapter and its optimizer. A warm start ignores the first five."""

    rank: int = 16
    alpha: float = 32.0
    targets: tuple[str, ...] = ()
    rslora: bool = False
    shared_outer: bool = False
    beta1: float = 0.9
    beta2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_gradient_norm: float = 1.0
    optimizer_state: OptimizerState = "f32"
    batch_tokens: int = 4096  # in one forward pass; a step accumulates as many as it needs
    recompute: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        self._require(0, "weight_decay", "max_gradient_norm", "alpha")
        self._require(1, "rank", "batch_tokens")
        if isinstance(self.targets, str):
            raise Error(f"targets is a tuple of names, such as ({self.targets!r},)")
        self._require_choice("optimizer_state", OptimizerState)
        for name in ("beta1", "beta2"):
            if not 0 <= getattr(self, name) < 1:
                raise Error(f"--{name} must be at least 0 and below 1, not {getattr(self, name)}")
        if not 0 < self.adam_epsilon < math.inf:
            raise Error(f"--adam-epsilon must be above 0, not {self.adam_epsilon}")

    def _require(self, least: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not least <= value < 2**31:
                raise Error(f"{flag(name)} must be from {least} to 2^31, not {value}")

    def _require_choice(self, name: str, kind: object) -> None:
        if (value := getattr(self, name)) not in get_args(kind):
            raise Error(f"{flag(name)} must be one of {', '.join(get_args(kind))}, not {value}")

    def make_adapter(self, model: _core.Model, start: StrPath | None) -> _core.Adapter:
        """A trainable one: a copy of `start`, or else new."""
        if start is not None:
            return on_ranks(_core.Adapter.load)(model, start, trainable=True)
        shape = {name: getattr(self, name) for name in _NEW_ADAPTER}
        return on_ranks(_core.Adapter.create)(
            model, seed=derive_seed("adapter", self.seed), **shape
        )

    def warn_of_unused_shape(self) -> None:
        if unused := [n for n in _NEW_ADAPTER if getattr(self, n) != getattr(type(self), n)]:
            flags = ", ".join(map(flag, unused))
            _log.warning("Ignoring %s: a warm start keeps its adapter's shape", flags)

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
    learning_rate: float = 2e-4
    warmup_steps: int = 0
    decay: Decay = "constant"
    max_skipped: int = 10  # steps in a row with a gradient that is not finite, which end the run
    save_every: int = 50  # 0 saves only at the end
    keep_best: bool = True
    tensorboard: bool = False
    resume: bool = False
    # No option, but all that the command line was given, for the run to save.
    flags: Mapping[str, object] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, "learning_rate", "warmup_steps", "save_every")
        self._require(1, "max_skipped")
        self._require_choice("decay", Decay)

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 1. Decay would reach 0 after the last."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factors[self.decay]

    def values(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "flags"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_toml(values: Mapping[str, object]) -> str:
    """Numbers, strings, paths and lists of them. TOML has no None, so those are left out."""
    return "".join(f"{name} = {_toml(v)}\n" for name, v in values.items() if v is not None)


def _toml(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(float(value))
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
