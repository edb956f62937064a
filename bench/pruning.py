"""REAP against pruning by frequency and at random, and then Router-KD, on a trained model.

Prints a JSON line for each result, with its KL from the whole model on held-out sequences.
"""

import argparse
import json
import math
import shutil
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import nybble
from nybble import _core
from nybble.data.calibration import CalibrationOptions, load_calibration

_VALIDATION = 2  # distill wants held-out sequences of its own


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", action="append", required=True, help="may be repeated")
    parser.add_argument("--keep", type=int, required=True)
    parser.add_argument("--samples", type=int, default=128, help="to calibrate and to distill on")
    parser.add_argument("--held-out", type=int, default=24)
    parser.add_argument("--length", type=int, default=192)
    parser.add_argument("--seeds", type=int, default=3, help="of random pruning")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--skip", choices=["rivals", "router-kd"])
    parser.add_argument("--work", type=Path, help="keeps REAP's result here, for later runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=0)
    return parser.parse_args()


def standard_error(sums: list[float], counts: list[int]) -> float:
    """Of a mean over tokens, taking the sequences as the independent draws."""
    mean = sum(sums) / sum(counts)
    residuals = [total - mean * count for total, count in zip(sums, counts, strict=True)]
    return statistics.stdev(residuals) * math.sqrt(len(sums)) / sum(counts)


class Experiment:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        self._placement = {"device": arguments.device, "threads": arguments.threads}
        self._whole = nybble.Model(arguments.model, **self._placement)
        drawn = load_calibration(
            self._whole.folder,
            arguments.data,
            CalibrationOptions(samples=arguments.samples, max_length=arguments.length),
            held_out=arguments.held_out + _VALIDATION,
        )
        self._rows = [{"input_ids": tokens} for tokens in drawn.sequences]
        self._tokens = sum(map(len, drawn.sequences))
        self._validation = [{"input_ids": tokens} for tokens in drawn.held_out[-_VALIDATION:]]
        self._held_out = drawn.held_out[:-_VALIDATION]
        self._reap_sums: list[float] = []

    def run(self) -> None:
        reap = (self._arguments.work or self._scratch) / "reap"
        options = nybble.PruneOptions(samples=len(self._rows), held_out=0)
        if not (reap / "config.json").exists():
            self._prune(reap, options)
        self._measure("reap", reap, calibration_tokens=self._tokens)

        if self._arguments.skip != "rivals":
            self._try("frequency", replace(options, method="frequency", statistics=reap))
            for seed in range(self._arguments.seeds):
                self._try(f"random, seed {seed}", replace(options, method="random", seed=seed))
        if self._arguments.skip != "router-kd":
            distilled = self._scratch / "distilled"
            report = self._distill(reap, distilled)
            self._measure("reap, then router-kd", distilled, steps=report["steps"])

    def _try(self, name: str, options: nybble.PruneOptions) -> None:
        folder = self._scratch / "rival"
        self._prune(folder, options)
        self._measure(name, folder)
        shutil.rmtree(folder)

    def _prune(self, out: Path, options: nybble.PruneOptions) -> None:
        source, keep = self._whole.folder, self._arguments.keep
        nybble.prune(source, out, keep, self._rows, options, **self._placement)

    def _distill(self, student: Path, out: Path) -> dict[str, object]:
        options = nybble.DistillOptions(
            train="router",
            samples=len(self._rows),
            held_out=_VALIDATION,
            batch_size=self._arguments.batch_size,
            learning_rate=self._arguments.learning_rate,
            warmup_steps=2,
            decay="linear",
            eval_every=0,
            recompute=False,
        )
        return nybble.distill(
            *(student, self._whole.folder, self._rows, out, options),
            eval_data=self._validation,
            **self._placement,
        )

    def _measure(self, name: str, folder: Path, **more: object) -> None:
        model = nybble.Model(folder, **self._placement)
        results = _core.divergences(self._whole.core, model.core, self._held_out)
        summary = _core.summarize_divergences(results)
        sums, counts = [sum(row.kl) for row in results], [len(row.kl) for row in results]
        self._reap_sums = self._reap_sums or sums
        excess = [own - reap for own, reap in zip(sums, self._reap_sums, strict=True)]
        line = {
            "method": name,
            "kl": summary["kl"],
            "kl_error": standard_error(sums, counts),
            "kl_over_reap": sum(excess) / sum(counts),
            "kl_over_reap_error": standard_error(excess, counts),
            "top1_agreement": summary["top1_agreement"],
            "perplexity": math.exp(summary["loss"]),
            "whole_perplexity": math.exp(summary["reference_loss"]),
            "held_out_tokens": summary["tokens"],
        }
        print(json.dumps(line | more), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Experiment(parse_arguments(), Path(scratch)).run()
