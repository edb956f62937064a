"""The full demo's pruning: REAP, then router distillation, each judged against the whole model."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nybble import _core
from nybble.compress.distill import distill
from nybble.compress.prune import RECORD_FILE, STATISTICS_FILE, PruneOptions, prune
from nybble.data.calibration import CalibrationOptions, load_calibration
from nybble.demo.recipe import Pruning
from nybble.files import read_object
from nybble.model import Model
from nybble.run import Metrics, OnStep

_RANDOM_DRAWS = 5
_log = logging.getLogger(__name__)


class Shrinking:
    """`placement` holds the device, the precision and the threads. Results gather in `runs`."""

    def __init__(
        self,
        source: Path,
        texts: Iterable[dict[str, str]],
        recipe: Pruning,
        runs: Path,
        seed: int,
        placement: dict[str, Any],
    ) -> None:
        self._source, self._recipe, self._runs = source, recipe, runs
        self._seed, self._placement = seed, placement
        sample = CalibrationOptions(samples=recipe.distillation.samples, seed=seed)
        drawn = load_calibration(source, texts, sample, recipe.distillation.held_out)
        self._rows, self._held_out = drawn.sequences, drawn.held_out
        self._whole = Model(source, **placement)

    def prune(self) -> dict[str, Any]:
        """REAP's result goes on to be distilled. The other methods' are only measured."""
        reap = PruneOptions(samples=len(self._rows), held_out=0, seed=self._seed)
        rival = replace(reap, statistics=self._runs / "reap")
        kl = {
            "reap": self._kl_after("reap", reap),
            "frequency": self._kl_after("frequency", replace(rival, method="frequency")),
        }
        random_kl = [
            self._kl_after(f"random-{draw}", replace(rival, method="random", seed=draw))
            for draw in range(_RANDOM_DRAWS)
        ]
        record = read_object(self._runs / "reap" / RECORD_FILE)
        layers = read_object(self._runs / "reap" / STATISTICS_FILE)["layers"]
        _log.info("Kept %d of %d experts", self._recipe.keep, record["source_experts"])
        return {
            "source_experts": record["source_experts"],
            "keep": self._recipe.keep,
            "held_out_sequences": len(self._held_out),
            "kl": kl,
            "random_kl": random_kl,
            "layers": [layer | {"kept": record["kept"][str(layer["layer"])]} for layer in layers],
        }

    def distill(self, out: Path, on_step: OnStep) -> list[Metrics]:
        history: list[Metrics] = []

        def record(line: Metrics) -> None:
            history.append(dict(line))
            on_step(line)

        distill(
            self._runs / "reap",
            self._source,
            _as_rows(self._rows),
            out,
            replace(self._recipe.distillation, seed=self._seed),
            eval_data=_as_rows(self._held_out),
            on_step=record,
            **self._placement,
        )
        return history

    def kl(self, folder: Path) -> float:
        """From the whole model, on sequences that neither pruning nor distillation saw."""
        model = Model(folder, **self._placement)
        results = _core.divergences(self._whole.core, model.core, self._held_out)
        return _core.summarize_divergences(results)["kl"]

    def _kl_after(self, name: str, options: PruneOptions) -> float:
        rows = None if options.statistics else _as_rows(self._rows)
        prune(self._source, self._runs / name, self._recipe.keep, rows, options, **self._placement)
        return self.kl(self._runs / name)


def _as_rows(sequences: Sequence[list[int]]) -> list[dict[str, list[int]]]:
    return [{"input_ids": tokens} for tokens in sequences]
