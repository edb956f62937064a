"""The step loop, and what it keeps in the run's folder."""

import json
import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from hashlib import blake2b
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from nybble import _core
from nybble._core import Error
from nybble.durable import write_json, write_text
from nybble.files import StrPath, at_home, read_object
from nybble.options import flag
from nybble.reports.page import page
from nybble.run import charts
from nybble.run.journal import Journal, Metrics, Transcript, require_tensorboard
from nybble.run.options import TrainOptions, as_toml
from nybble.run.signals import Interruption
from nybble.run.storage import FORMAT, Checkpoints, locked
from nybble.seeds import shuffled

OnStep = Callable[[Metrics], None]
TakeStep = Callable[[int, float], Metrics]

OWN_METRICS = frozenset({"step", "steps", "learning_rate", "seconds", "save_seconds", "skipped"})

_FREE_ON_RESUME = {
    *("steps", "epochs", "resume", "save_every", "eval_every", "batch_tokens", "recompute"),
    *("max_skipped", "keep_best", "tensorboard", "eval_episodes", "env_workers", "env_timeout"),
    *("rollout_url", "rollout_timeout"),
}
_REWRITTEN = ("best", "run.json", "options.toml", "episodes.jsonl", "report.html")
_SECONDS_BETWEEN_REPORTS = 30
_log = logging.getLogger(__name__)


class Progress(Metrics):
    """What `on_step` gets: a step's metrics and the total `steps`, with the run so far."""

    history: Sequence[Metrics]
    episodes: Sequence[Transcript]
    warnings: Sequence[str]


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
        self._model, self._folder, self._options = model, at_home(out), options
        if model.trainable and (options.resume or model.adapter):
            raise Error("a run that trains every weight can neither resume nor use an adapter")
        if model.adapter and model.adapter_folder is None and not options.resume:
            _log.warning("Starting a new adapter: to go on from the model's, save and load it")
        if options.tensorboard:
            require_tensorboard()
        settings = {**identity, "config_digest": _config_digest(model), **options.values()}
        self._record = self._open(json.loads(json.dumps(settings, default=str)))
        self.warm_start: str | None = self._record["warm_start"]

        self._checkpoints = Checkpoints(self._folder)
        self._done = self._saved = self._checkpoints.newest()
        checkpoint = self._checkpoints.open(self._saved) if self._saved else None
        self.resumed_from = checkpoint
        self.carried: Path | None = None  # a folder of which checkpoints keep a copy
        self._adapter: _core.Adapter | None = None
        parameters = self._restore(checkpoint)
        self.trainer = options.make_trainer(model.core, self._adapter, parameters)
        if checkpoint:
            self.trainer.load_state(checkpoint / "optimizer.safetensors")
            _log.info("Resuming after step %d", self._done)
        elif options.resume:
            _log.warning("%s has no checkpoint to resume: starting from step 1", self._folder)

        rating = self._folder / "best" / "best.json"
        self._best = read_object(rating) if checkpoint else {}
        if self._best and self._best.get("format") != FORMAT:
            raise Error(f"{rating} is not of format {FORMAT}, so the run cannot resume")
        self._interruption, self._watch = Interruption(), _core.HealthWatch()
        self._faults: list[str] = []  # of this step's updates
        self._shown: list[Transcript] = []
        self._skipped_in_a_row = 0
        self._between_steps = True  # The weights are those of step `_done`.
        self._next_report = -math.inf

    def train(
        self,
        steps: int,
        take_step: TakeStep,
        on_step: OnStep | None,
        within: AbstractContextManager[object] | None = None,
    ) -> list[Metrics]:
        """Calls `take_step(step, learning rate)` up to step `steps`; returns every step's line.

        `within` is left once the run is saved, and while its folder is still locked.
        """
        if steps < self._done:
            raise Error(f"{self._folder} is already at step {self._done}; raise --steps")
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(self._folder), self._interruption.held_back(), within or nullcontext():
            self._begin(steps)
            try:
                while self._done < steps:
                    self._interruption.deliver()
                    self._advance(steps, take_step)
                    if on_step:
                        on_step(self._progress(steps))
            except BaseException:
                if self._between_steps:
                    self._save_on_leaving()
                raise
            finally:
                self._write_report(steps)
        self._interruption.deliver()
        return self._journal.history

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For what precedes a step's first update. A signal or error here saves the last step."""
        self._between_steps = True
        with self._interruption.allowed():
            yield
        self._between_steps = False

    def note_update(self) -> None:
        """To follow each update, in a step that takes several."""
        if self.trainer.fault:
            self._faults.append(self.trainer.fault)

    def show(self, episode: Transcript) -> None:
        """Keeps an episode of this step for the view and the report."""
        self._shown.append(episode)

    def rewarded(self, reward: float) -> None:
        """To precede the step's first update, since these weights earned the reward.

        They are rated by it or by the mean of the last steps, whichever is lower: a lucky batch
        does not make them the best, and neither do the rewards from before a collapse.
        """
        recent = self._journal.history[1 - self._watch.window :]
        earlier = [line.get("reward", math.nan) for line in recent]
        mean = fmean([*filter(math.isfinite, earlier), reward])
        self._offer("reward", min(reward, mean), self._done)

    def evaluated(self, name: str, value: float, *, before: bool = False) -> None:
        """Rates the weights by a held-out figure, after this step's update or else `before` it."""
        self._offer(name, value, self._done + (not before))

    def _offer(self, name: str, value: float, step: int) -> None:
        if self._adapter is None or not self._options.keep_best or not math.isfinite(value):
            return
        if self._best.get("metric") == name:
            gain = value - self._best["value"]
            if (-gain if name.endswith("loss") else gain) <= 0:
                return
        self._best = {"format": FORMAT, "step": step, "metric": name, "value": value}
        self._adapter.save(self._folder / "best", self._model.name)
        write_json(self._folder / "best" / "best.json", self._best)

    def _begin(self, steps: int) -> None:
        folder, options = self._folder, self._options
        write_json(folder / "run.json", self._record)
        given = {"model": self._model.name, "out": folder, **(options.flags or options.values())}
        given |= {"adapter": self.warm_start, "resume": None}
        write_text(folder / "options.toml", as_toml(given))
        self._journal = Journal(folder, self._done, tensorboard=options.tensorboard)
        for line in self._journal.history:
            self._watch.add(line)
        for torn in (*folder.glob("adapter/*.partial-*"), *folder.glob("best/*.partial-*")):
            torn.unlink()
        self._model.adapter = self._adapter
        if steps == self._done:  # The run may have died just after it named its last checkpoint.
            self._checkpoints.keep_only(steps)
            self._publish()

    def _advance(self, steps: int, take_step: TakeStep) -> None:
        step, began = self._done + 1, time.perf_counter()
        rate, updates = self._options.rate_at(step, steps), self.trainer.steps
        self._between_steps, self._faults, self._shown = False, [], []
        line = {"step": step, **take_step(step, rate), "learning_rate": rate}
        if not self._faults and not math.isfinite(line.get("gradient_norm", 0)):
            self.note_update()
        skipped = bool(self._faults) and self.trainer.steps == updates
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._faults:
            line["skipped"] = len(self._faults)
            notice = "Step %d: skipped an update whose gradient is not finite. It arose %s"
            _log.warning(notice, step, self._faults[0])

        # Weights that give no finite gradient do not replace a checkpoint that may be sound.
        stuck = self._skipped_in_a_row >= min(self._options.max_skipped, steps)
        every = 0 if self._model.trainable or skipped else self._options.save_every
        if saves := is_due(step, every, steps) and not stuck:
            saving = time.perf_counter()
            self._stage()
            line["save_seconds"] = round(time.perf_counter() - saving, 4)
        line["seconds"] = round(time.perf_counter() - began, 4)
        self._journal.add(line, self._shown)
        if stuck:
            raise Error(
                f"no step after step {step - self._skipped_in_a_row} has had a finite gradient. "
                f"The fault arose {self._faults[0]}. "
                "Check the model with verify, or lower --learning-rate"
            )
        self._done = step
        if saves:
            self._commit()
        self._between_steps = True

        warnings = self._watch.add(line)
        for warning in warnings:
            _log.warning("%s", warning)
        if warnings or time.monotonic() > self._next_report:
            self._write_report(steps)

    def _progress(self, steps: int) -> Progress:
        progress = Progress(self._journal.history[-1], steps=steps)
        progress.history, progress.episodes = self._journal.history, self._journal.episodes
        progress.warnings = self._watch.warnings
        return progress

    def _save_on_leaving(self) -> None:
        if self._done > self._saved:
            self._stage()
            self._commit()
        if self._done and not self._model.trainable:
            _log.warning("Stopped with step %d saved; --resume goes on from there", self._done)

    def _write_report(self, steps: int) -> None:
        began = time.monotonic()
        history, settings = self._journal.history, self._record["settings"]
        summary: dict[str, object] = {"model": self._model.name}
        summary["steps"] = f"{len(history)} of {steps}"
        if skipped := sum(line.get("skipped", 0) for line in history):
            summary["skipped_updates"] = skipped
        if best := self._best:
            summary["best/"] = f"after step {best['step']}, {best['metric']} {best['value']:.4g}"
        summary["options"] = [{"name": name, "value": value} for name, value in settings.items()]
        text = page(
            f"nybble {settings['command']}",
            summary,
            charts.plots(history),
            warnings=self._watch.warnings,
            samples=charts.transcripts(self._journal.episodes),
        )
        write_text(self._folder / "report.html", text)
        # It takes longer as the run grows, and must stay a small part of the run's time.
        self._next_report = began + max(_SECONDS_BETWEEN_REPORTS, 100 * (time.monotonic() - began))

    def _open(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The contents of run.json, if this folder may be used."""
        file = self._folder / "run.json"
        start = self._model.adapter_folder
        given = None if start is None else str(start.resolve())
        if not continues_run(self._folder, self._options.resume):
            return {"format": FORMAT, "warm_start": given, "settings": settings}
        record = read_object(file)
        if record.get("format") != FORMAT or not {"settings", "warm_start"} <= record.keys():
            raise Error(f"{file} is missing or not of format {FORMAT}, so the run cannot resume")
        for name, value in settings.items():
            old = record["settings"].get(name, value)
            if name not in _FREE_ON_RESUME and old != value:
                what = flag(name) if hasattr(self._options, name) else name
                raise Error(
                    f"cannot resume {self._folder}: {what} was {old}, and is now {value}. "
                    f"--config {self._folder / 'options.toml'} repeats the run's flags"
                )
        if given not in (None, record["warm_start"], str((self._folder / "adapter").resolve())):
            if record["warm_start"] and not Path(record["warm_start"]).exists():
                _log.warning("Taking %s for %s, which is gone", given, record["warm_start"])
                record["warm_start"] = given
            else:
                _log.warning("Ignoring --adapter: a resumed run goes on from its own")
        return {**record, "settings": record["settings"] | settings}

    def _restore(self, checkpoint: Path | None) -> _core.Parameters | None:
        """Sets up what is trained. Returns it if it is neither the adapter nor the whole model."""
        if self.warm_start:
            self._options.warn_of_unused_shape()
        if not self._model.trainable:
            start = checkpoint / "adapter" if checkpoint else self.warm_start
            self._adapter = self._options.make_adapter(self._model.core, start)
        return None

    def _store(self, checkpoint: Path) -> None:
        if self._adapter is not None:
            self._adapter.save(checkpoint / "adapter", self._model.name)

    def _stage(self) -> None:
        if not self._model.trainable:
            with self._checkpoints.filling() as checkpoint:
                self._store(checkpoint)
                if self.carried:
                    shutil.copytree(self.carried, checkpoint / self.carried.name)
                self.trainer.save_state(checkpoint / "optimizer.safetensors")

    def _commit(self) -> None:
        if not self._model.trainable:
            self._journal.sync()
            self._checkpoints.commit(self._done)
        self._saved = self._done
        self._publish()

    def _publish(self) -> None:
        if self._adapter is None:
            self._model.save(self._folder / "model")
        else:
            self._adapter.save(self._folder / "adapter", self._model.name)
            self._model.adapter_folder = self._folder / "adapter"


def continues_run(folder: Path, resume: bool) -> bool:
    """Whether the folder holds a run, which is an error unless it is to be resumed."""
    nearest = next(filter(Path.exists, (folder, *folder.absolute().parents)))
    if not nearest.is_dir():
        raise Error(f"{nearest} is a file; --out names the run's folder")
    if not os.access(nearest, os.W_OK):
        raise Error(f"{nearest} cannot be written; choose another --out")
    if (folder / "adapter_config.json").exists():
        raise Error(f"{folder} is an adapter; give it as --adapter, and another folder as --out")
    if "settings" not in read_object(folder / "run.json"):
        for file in filter(Path.exists, map(folder.joinpath, _REWRITTEN)):
            raise Error(f"{file} is of no run here, and would be replaced: change --out")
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
    return lambda step: [examples[row] for row in shuffled(len(examples), seed, step, size)]


def is_due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)


def _config_digest(model: Trainee) -> str:
    """Tells apart architectures and quantization recipes, wherever the folder lies."""
    text = json.dumps(read_object(model.folder / "config.json"), sort_keys=True)
    return blake2b(text.encode(), digest_size=8).hexdigest()
