"""A run's checkpoints, which survive a kill at any moment, and the lock on its folder."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nybble._core import Error
from nybble.durable import sync, write_json
from nybble.files import read_object

FORMAT = 1
_NAME = re.compile(r"step-(0|[1-9][0-9]*)")


class Checkpoints:
    """A checkpoint is named only once it is on disk, and only then does the one before it go."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"
        self._partial = self._folder / "partial"

    def newest(self) -> int:
        """Its step, or 0."""
        return max(self._steps(), default=0)

    def open(self, step: int) -> Path:
        file = self._path(step) / "checkpoint.json"
        if read_object(file) != {"format": FORMAT, "step": step}:
            raise Error(f"{file} is missing, or not of format {FORMAT} and step {step}")
        return file.parent

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """An empty folder for the next one. It goes if filling it fails, as on a full disk."""
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir(parents=True)
        try:
            yield self._partial
        except BaseException:
            shutil.rmtree(self._partial, ignore_errors=True)
            raise

    def commit(self, step: int) -> None:
        write_json(self._partial / "checkpoint.json", {"format": FORMAT, "step": step})
        sync(*self._partial.rglob("*"), self._partial)
        self._partial.rename(self._path(step))
        sync(self._folder, self._folder.parent)
        self.keep_only(step)

    def keep_only(self, step: int) -> None:
        for other in self._steps() - {step}:
            shutil.rmtree(self._path(other))

    def _steps(self) -> set[int]:
        """Any other name, such as that of a copy, is the user's."""
        names = (_NAME.fullmatch(path.name) for path in self._folder.glob("step-*"))
        return {int(name[1]) for name in names if name}

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second run out of the folder, where the file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise Error(f"another run is training in {folder}") from error
        except OSError:
            pass
        yield
    finally:
        os.close(descriptor)
