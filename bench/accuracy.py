"""Perplexity and KL from BF16 for ModelOpt's NVFP4 and nybble's, on the same layers and data.

    python bench/accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct --out DIR --data A --data B

Two texts are scored: sequences that are held out from the calibration data, and Python's language
reference, which is unlike it. Checkpoints stay in DIR, and only those that are absent are made.
"""

import argparse
import json
import math
import pydoc_data.topics
import time
from dataclasses import replace
from pathlib import Path

import nybble
from nybble import _core
from nybble.data.calibration import Calibration, CalibrationOptions, load_calibration
from nybble.files import find_checkpoint

METHODS = (
    "modelopt-default",
    "modelopt-mse",
    "modelopt-local-hessian",
    "nybble",
    "nybble-span-16",
    "nybble-data",
)


def make(method: str, source: Path, calibration: Calibration, args: argparse.Namespace) -> None:
    out = args.out / method
    if method.startswith("modelopt-"):
        import modelopt_scales  # noqa: PLC0415 (torch is slow to load)

        modelopt_scales.quantize(
            source, out, method.removeprefix("modelopt-"), calibration.sequences
        )
    elif method == "nybble":
        nybble.quantize(source, out, threads=args.threads)
    else:
        options = nybble.QuantizeOptions(samples=len(calibration.sequences), held_out=0)
        if method == "nybble-span-16":
            options = replace(options, span=16)
        rows = [{"input_ids": tokens} for tokens in calibration.sequences]
        nybble.quantize(source, out, rows, options, threads=args.threads)


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def score(
    method: str,
    reference: nybble.Model,
    texts: dict[str, list[list[int]]],
    args: argparse.Namespace,
) -> None:
    for activations in args.activations:
        model = nybble.Model(args.out / method, threads=args.threads, activations=activations)
        for name, sequences in texts.items():
            results = _core.divergences(reference.core, model.core, sequences)
            summary = _core.summarize_divergences(results)
            report(
                method=method,
                activations=activations,
                text=name,
                tokens=summary["tokens"],
                kl=summary["kl"],
                perplexity=math.exp(summary["loss"]),
                bf16_perplexity=math.exp(summary["reference_loss"]),
                kl_by_sequence=[round(sum(one.kl) / len(one.kl), 5) for one in results],
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, action="append", required=True)
    parser.add_argument("--samples", type=int, default=48)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--held-out", type=int, default=12, help="sequences of each scored text")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--activations", nargs="*", default=["bf16", "nvfp4"])
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()

    source = find_checkpoint(args.model)
    options = CalibrationOptions(samples=args.samples, max_length=args.length)
    calibration = load_calibration(source, args.data, options, args.held_out)
    report(calibration=calibration.report(), digest=calibration.digest)
    manual = [{"text": text} for text in pydoc_data.topics.topics.values()]
    unlike = CalibrationOptions(samples=args.held_out, max_length=args.length)
    texts = {
        "held-out": calibration.held_out,
        "unlike": load_calibration(source, manual, unlike).sequences,
    }

    reference = nybble.Model(source, threads=args.threads)
    for method in args.methods:
        if not (args.out / method / "config.json").exists():
            start = time.process_time()
            make(method, source, calibration, args)
            report(method=method, core_seconds=round(time.process_time() - start, 1))
        score(method, reference, texts, args)


if __name__ == "__main__":
    main()
