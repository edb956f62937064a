"""A student, its run, and the checkpoint that it becomes."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from nybble import _core
from nybble._core import Error
from nybble.files import StrPath
from nybble.ranks import on_ranks
from nybble.reports.page import REPORT_FILE
from nybble.run import Run, TrainOptions, continues_run

ROUTERS = "routers.safetensors"
# What a run writes before its first step ends, each perhaps as a `.partial`.
_FIRST_FILES = ("run.json", "options.toml", "metrics.jsonl", "report.html", "tensorboard")
_log = logging.getLogger(__name__)


class Student:
    """What a run trains: the routers of a frozen model, or an adapter on it."""

    trainable = False

    def __init__(
        self, name: str, folder: Path, loaded: _core.Student, adapter_folder: Path | None
    ) -> None:
        self.name, self.folder, self.loaded = name, folder, loaded
        self.core = loaded.model
        self.adapter_folder = adapter_folder
        self.adapter: _core.Adapter | None = None

    def save(self, folder: StrPath) -> None:
        self.loaded.save_routers(Path(folder, ROUTERS))


class RouterRun(Run):
    """A run that trains a student's routers. An adapter, if there is one, stays as it is."""

    def __init__(
        self, student: Student, out: Path, options: TrainOptions, identity: Mapping[str, object]
    ) -> None:
        self._student = student
        super().__init__(student, out, options, identity)

    def _restore(self, checkpoint: Path | None) -> _core.Parameters:
        if self.warm_start is not None:
            self._adapter = on_ranks(_core.Adapter.load)(self._student.core, self.warm_start)
            _log.warning("The adapter is neither trained nor merged: use the result with it")
        if checkpoint is not None:
            self._student.loaded.load_routers(checkpoint / ROUTERS)
        return self._student.loaded.routers

    def _store(self, checkpoint: Path) -> None:
        self._student.save(checkpoint)

    def _publish(self) -> None:
        """The routers go into a model only at the end, since that copies all of it."""


def is_unfinished(out: Path) -> bool:
    """Whether a run began in `out`, and did not reach its closing report."""
    return (out / "run.json").exists() and not (out / REPORT_FILE).exists()


def require_free_folder(
    out: Path, sources: Iterable[Path | None], logits: Path | None, *, resume: bool
) -> None:
    """Fails unless `out` is new, or empty but for the teacher's logits, or a run to resume."""
    for source in sources:
        if source is not None and out.resolve().is_relative_to(source.resolve()):
            raise Error(f"{out} is the source {source}, or inside it: choose a new or empty folder")
    if continues_run(out, resume) and (out / "run.json").exists():
        return
    whole = {*_FIRST_FILES, *([logits.name] if logits else [])}
    own = whole | {f"{name}.partial" for name in whole}
    if others := {file.name for file in out.glob("*")} - own:
        raise Error(f"{out} already holds {min(others)}: choose a new or empty folder")


def require_room(student: Path, out: Path) -> None:
    """Fails unless the disk of `out` can take a copy of the student."""
    needed = sum(file.stat().st_size for file in student.glob("*.safetensors"))
    needed -= sum(file.stat().st_size for file in _staging(out).rglob("*.safetensors"))
    place = next(folder for folder in (out.resolve(), *out.resolve().parents) if folder.exists())
    if (free := shutil.disk_usage(place).free) < needed:
        raise Error(
            f"the checkpoint needs {needed / 1e9:.2f} GB of disk space in {out}, "
            f"and {free / 1e9:.2f} GB are free"
        )


def publish_checkpoint(out: Path, write: Callable[[Path], str]) -> dict[str, Any]:
    """Has `write` make a checkpoint aside, and moves it into the run's folder, in place of any that
    is there. The folder has a config.json only while it holds a whole model."""
    staging = _staging(out)
    if any(not file.name.startswith(".") for file in staging.glob("*")):
        shutil.rmtree(staging)  # A run died while it moved these.
    report = dict(json.loads(write(staging)))
    for old in (out / REPORT_FILE, out / "config.json", *out.glob("model*.safetensors*")):
        old.unlink(missing_ok=True)
    for file in sorted(staging.iterdir(), key=lambda file: file.name == "config.json"):
        if file.is_dir():
            shutil.rmtree(out / file.name, ignore_errors=True)
        file.replace(out / file.name)
    shutil.rmtree(staging)
    for warning in report.get("warnings", ()):
        _log.warning("%s", warning)
    return report


def _staging(out: Path) -> Path:
    return out / "checkpoints" / "model"
