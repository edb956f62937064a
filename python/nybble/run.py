"""What training commands share: options, the schedule, the step loop and the run's folder."""

import json
import logging
import math
import os
import random
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

from nybble import _core
from nybble._core import Error
from nybble.files import StrPath, read_object
from nybble.seeds import derive_seed

Metrics = dict[str, float]
OnStep = Callable[[Metrics], None]
Decay = Literal["constant", "linear", "cosine"]

_FORMAT = 1
_FREE_ON_RESUME = {"steps", "resume", "save_every", "eval_every", "batch_tokens", "recompute"}
_NEW_ADAPTER = ("rank", "alpha", "targets")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    learning_rate: float = 2e-4
    warmup_steps: int = 0
    decay: Decay = "constant"
    beta2: float = 0.999
    weight_decay: float = 0.0
    max_gradient_norm: float = 1.0
    rank: int = 16  # rank, alpha and targets shape a new adapter; a warm start keeps its own
    alpha: float = 32.0
    targets: tuple[str, ...] = ()
    batch_tokens: int = 4096  # in one forward pass; a step accumulates as many as it needs
    recompute: bool = True
    seed: int = 0
    save_every: int = 50  # 0 saves only at the end
    resume: bool = False

    def __post_init__(self) -> None:
        self._require(0, "learning_rate", "warmup_steps", "weight_decay", "save_every")
        self._require(0, "max_gradient_norm", "alpha")
        self._require(1, "rank", "batch_tokens")
        if self.decay not in get_args(Decay):
            raise Error(f"--decay must be one of {', '.join(get_args(Decay))}, not {self.decay}")

    def _require(self, least: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not least <= value < 2**31:
                raise Error(f"{_flag(name)} must be from {least} to 2^31, not {value}")

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 1. Decay would reach 0 after the last."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factors[self.decay]


class Trainee(Protocol):
    """What a run needs of a model."""

    name: str
    folder: Path
    core: _core.Model
    trainable: bool
    adapter: _core.Adapter | None
    adapter_folder: Path | None

    def save(self, folder: StrPath) -> None: ...


class Run:
    """A trainer and its folder. From here on, the model uses the adapter that is being trained.

    `identity` is what, beside the options, a resumed run must share with the original.
    """

    def __init__(
        self, model: Trainee, out: StrPath, options: TrainOptions, identity: Mapping[str, object]
    ) -> None:
        self._model, self._folder, self._options = model, Path(out), options
        self._metrics_file = self._folder / "metrics.jsonl"
        if model.trainable and (options.resume or model.adapter):
            raise Error("a run that trains every weight can neither resume nor use an adapter")
        settings = {**identity, "config_digest": _config_digest(model), **asdict(options)}
        self._record = self._open(json.loads(json.dumps(settings)))
        self.warm_start: str | None = self._record["warm_start"]

        saved = self._folder.glob("checkpoints/step-*")
        self._done = max((int(n) for p in saved if (n := p.name[5:]).isdecimal()), default=0)
        self._adapter: _core.Adapter | None = None
        parameters = self._restore(self._checkpoint(self._done) if self._done else None)
        self.trainer = _core.Trainer(
            model.core,
            self._adapter,
            parameters=parameters,
            beta2=options.beta2,
            weight_decay=options.weight_decay,
            max_gradient_norm=options.max_gradient_norm,
            batch_tokens=options.batch_tokens,
            recompute=options.recompute,
        )
        if self._done:
            self.trainer.load_state(self._checkpoint(self._done) / "optimizer.safetensors")
            _log.info("Resuming after step %d", self._done)

    def train(
        self, steps: int, take_step: Callable[[int, float], Metrics], on_step: OnStep | None
    ) -> list[Metrics]:
        """Calls `take_step(step, learning rate)` up to step `steps`; returns every step's line."""
        if steps < self._done:
            raise Error(f"{self._folder} is already at step {self._done}; raise --steps")
        history = self._read_metrics()
        self._folder.mkdir(parents=True, exist_ok=True)
        _replace(self._folder / "run.json", json.dumps(self._record, indent=2) + "\n")
        _replace(self._metrics_file, "".join(json.dumps(line) + "\n" for line in history))
        self._model.adapter = self._adapter
        save_every = 0 if self._model.trainable else self._options.save_every
        if steps == self._done:
            self._publish()  # The run may have died between its last checkpoint and this.

        for step in range(self._done + 1, steps + 1):
            began, rate = time.perf_counter(), self._options.rate_at(step, steps)
            line = {"step": step, **take_step(step, rate), "learning_rate": rate}
            line["seconds"] = round(time.perf_counter() - began, 4)
            if bad := [name for name, value in line.items() if not math.isfinite(value)]:
                raise Error(f"step {step}: {bad[0]} is not finite; try a lower --learning-rate")
            with self._metrics_file.open("a") as file:
                file.write(json.dumps(line) + "\n")
            history.append(line)
            if is_due(step, save_every, steps):
                self._save(step)
            if on_step:
                on_step(line | {"steps": steps})
        return history

    def _open(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The contents of run.json, if this folder may be used."""
        file = self._folder / "run.json"
        start = self._model.adapter_folder
        given = None if start is None else str(start.resolve())
        if not continues_run(self._folder, self._options.resume):
            return {"format": _FORMAT, "warm_start": given, "settings": settings}
        record = read_object(file)
        if record.get("format") != _FORMAT or not {"settings", "warm_start"} <= record.keys():
            raise Error(f"{file} is missing or not of format {_FORMAT}, so the run cannot resume")
        for name, value in settings.items():
            if (
                name not in _FREE_ON_RESUME
                and (old := record["settings"].get(name, value)) != value
            ):
                what = _flag(name) if hasattr(self._options, name) else name
                raise Error(f"cannot resume {self._folder}: {what} was {old}, and is now {value}")
        if given not in (None, record["warm_start"], str((self._folder / "adapter").resolve())):
            _log.warning("Ignoring --adapter: a resumed run goes on from its own")
        return {**record, "settings": settings}

    def _restore(self, checkpoint: Path | None) -> _core.Parameters | None:
        """Sets up what is trained. Returns it if it is neither the adapter nor the whole model."""
        if not self._model.trainable:
            start = checkpoint / "adapter" if checkpoint else self.warm_start
            self._adapter = self._trainable_adapter(start)
        return None

    def _store(self, checkpoint: Path) -> None:
        if self._adapter is not None:
            self._adapter.save(checkpoint / "adapter", self._model.name)

    def _trainable_adapter(self, start: StrPath | None) -> _core.Adapter:
        if start is not None:
            usual = type(self._options)
            unused = [n for n in _NEW_ADAPTER if getattr(self._options, n) != getattr(usual, n)]
            if unused and self.warm_start:
                flags = ", ".join(map(_flag, unused))
                _log.warning("Ignoring %s: a warm start keeps its adapter's shape", flags)
            return _core.Adapter.load(self._model.core, start, trainable=True)
        return _core.Adapter.create(
            self._model.core,
            rank=self._options.rank,
            alpha=self._options.alpha,
            targets=self._options.targets,
            seed=derive_seed("adapter", self._options.seed),
        )

    def _read_metrics(self) -> list[Metrics]:
        """The lines up to the checkpoint. Later ones, whole or torn, are of steps to be retaken."""
        lines = self._metrics_file.read_bytes().splitlines() if self._metrics_file.exists() else []
        try:
            return [json.loads(line) for line in lines[: self._done]]
        except ValueError as error:
            raise Error(f"{self._metrics_file} is damaged: {error}") from error

    def _checkpoint(self, step: int) -> Path:
        return self._folder / "checkpoints" / f"step-{step}"

    def _save(self, step: int) -> None:
        """A checkpoint is named only once it is on disk, and only then does the last one go."""
        if not self._model.trainable:
            partial = self._folder / "checkpoints" / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            self._store(partial)
            self.trainer.save_state(partial / "optimizer.safetensors")
            _sync(self._metrics_file, *partial.rglob("*"), partial)
            latest = partial.rename(self._checkpoint(step))
            _sync(latest.parent)
            for older in set(latest.parent.glob("step-*")) - {latest}:
                shutil.rmtree(older)
        self._publish()

    def _publish(self) -> None:
        if self._adapter is None:
            self._model.save(self._folder / "model")
        else:
            self._adapter.save(self._folder / "adapter", self._model.name)
            self._model.adapter_folder = self._folder / "adapter"


def continues_run(folder: Path, resume: bool) -> bool:
    """Whether the folder holds a run, which is an error unless it is to be resumed."""
    if folder.is_file():
        raise Error(f"{folder} is a file; --out names the run's folder")
    metrics = folder / "metrics.jsonl"
    used = any((folder / name).exists() for name in ("adapter", "model", "checkpoints"))
    used = used or (metrics.exists() and metrics.stat().st_size > 0)
    if used and not resume:
        raise Error(f"{folder} already holds a run: pass --resume, or another --out")
    return used


def shuffled_batches(
    examples: Sequence[_core.Example], size: int, seed: int
) -> Callable[[int], list[_core.Example]]:
    """Gives each step's batch. The steps go round the examples, in a new order each time."""
    count = len(examples)

    @lru_cache(maxsize=2)
    def shuffled(epoch: int) -> list[_core.Example]:
        return random.Random(derive_seed("order", seed, epoch)).sample(examples, count)

    return lambda step: [
        shuffled(place // count)[place % count] for place in range((step - 1) * size, step * size)
    ]


def is_due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)


def _config_digest(model: Trainee) -> str:
    """Tells apart architectures and quantization recipes, wherever the folder lies."""
    text = json.dumps(read_object(model.folder / "config.json"), sort_keys=True)
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(file: Path, text: str) -> None:
    partial = file.with_suffix(".partial")
    partial.write_text(text)
    _sync(partial)
    partial.replace(file)
