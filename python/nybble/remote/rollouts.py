"""A run's episodes from rollout servers: the adapter's versions, and playing a step ahead."""

import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from nybble import _core
from nybble.durable import write_text
from nybble.model import Model
from nybble.play.rollout import Playing
from nybble.remote.connection import Expected
from nybble.remote.fleet import Fleet
from nybble.run import Run
from nybble.seeds import derive_seed
from nybble.train.algorithms import RlOptions
from nybble.train.batches import Batch

_PROBE = "The river rose all night, and by morning the old stone bridge was under water again."
_PROBE_TOKENS = 32


class RemoteRollouts:
    """Version n is the adapter after n steps.

    The run must hold its folder's lock, since this replaces what an earlier process left.
    """

    def __init__(self, model: Model, run: Run, out: Path, options: RlOptions) -> None:
        self._model, self._options, self._run = model, options, run
        self._folder = out / "rollouts"
        self._folder.mkdir(exist_ok=True)
        self._keep_only(None)
        self._ahead = ThreadPoolExecutor(1)
        self._next: Future[Batch] | None = None
        self._fleet = Fleet(options.rollout_url, options.rollout_timeout, self._expected())

    def start(self) -> None:
        self._fleet.start()

    def playing(self, how: Playing) -> Playing:
        """The same on the servers, with the present weights, once they are free."""
        wait([self._next] if self._next else [])
        return self._with(how, how.step, self._saved(how.step))

    def batch(self, how: Playing, draw: Callable[[Playing], Batch]) -> Batch:
        """That of the step after `how.step`."""
        if not self._options.rollout_ahead:
            return draw(self.playing(how))

        def begin(done: int, version: int, adapter: Path) -> Future[Batch]:
            apart = replace(how, step=done, seconds=defaultdict(float))
            return self._ahead.submit(draw, self._with(apart, version, adapter))

        with how.timing("rollout"):
            done, present = how.step, self._saved(how.step)
            batch = self._next or begin(done, *self._first(done))
            self._next = begin(done + 1, done, present) if done + 1 < how.steps else None
            return batch.result()

    def retire(self, done: int) -> None:
        """To precede the update of version `done`, which may still play the step after it."""
        self._keep_only(self._saved(done))
        self._run.carried = self._saved(done) if self._options.rollout_ahead else None

    @property
    def servers(self) -> int:
        return len(self._fleet.live)

    def close(self) -> None:
        self._ahead.shutdown(wait=False, cancel_futures=True)
        self._fleet.close()
        self._keep_only(None)

    def _with(self, how: Playing, version: int, adapter: Path) -> Playing:
        def sample(
            requests: list[_core.Request], places: Sequence[float]
        ) -> list[_core.Completion]:
            batch = _core.Round(requests, self._model.vocabulary)
            self._fleet.generate(batch, places, adapter)
            return batch.completions()

        return replace(how, sampler=sample, lag=how.step - version)

    def _first(self, done: int) -> tuple[int, Path]:
        """The version that plays first: in a resumed run, the one that its checkpoint carries."""
        checkpoint = self._run.resumed_from
        if checkpoint and (carried := checkpoint / f"version-{done - 1}").exists():
            return done - 1, carried
        return done, self._saved(done)

    def _saved(self, version: int) -> Path:
        folder = self._folder / f"version-{version}"
        if not folder.exists() and self._model.adapter:
            self._model.adapter.save(folder, self._model.name)
        return folder

    def _keep_only(self, kept: Path | None) -> None:
        for folder in set(self._folder.glob("version-*")) - {kept}:
            shutil.rmtree(folder)

    def _expected(self) -> Expected:
        """A copy of the run's folder gets another prefix, and the run itself keeps its own."""
        model, file = self._model, self._folder / "id"
        if not file.exists():
            write_text(file, secrets.token_hex(8))
        prefix = f"rl-{derive_seed(file.read_text(), str(file.resolve())):012x}-"
        counted = range(min(_PROBE_TOKENS, model.vocabulary))
        text = model.chat.encode(_PROBE, special=True) if model.has_tokenizer else counted
        tokens = list(text)[: min(_PROBE_TOKENS, model.max_positions - 1)]
        probe = _core.Probe(tokens, model.core.score([tokens])[0])
        return Expected(_core.checkpoint_digest(model.folder), probe, prefix)
