"""The demo's GRPO with and without the KL and entropy terms, from one SFT start for each seed.

    python bench/regularizers.py --out DIR [--seeds 0 1 2] [--steps N] [--device cuda] [--jobs N]

Prints a JSON line for each start and each run, as it ends.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import nybble
from nybble.demo import demo
from nybble.demo.recipe import QUICK
from nybble.games.platformer import Platformer, evaluate

VARIANTS: dict[str, dict[str, Any]] = {
    "none": {},
    "kl": {"kl": 0.01},
    "entropy": {"entropy": 0.01},
}
LAST_STEPS = 20  # over which a run's entropy is averaged


def start(out: Path, seed: int, device: str) -> dict[str, object]:
    """The demo up to SFT. Its one step of GRPO is not used."""
    recipe = replace(QUICK, rl=replace(QUICK.rl, steps=1))
    summary = demo(out / str(seed), seed=seed, device=device, threads=1, recipe=recipe)
    return {"seed": seed, "variant": "sft", "flag_rate": summary["flag_rate"]["sft"]}


def run(out: Path, seed: int, device: str, variant: str, steps: int) -> dict[str, object]:
    folder = out / str(seed)
    model = nybble.Model(folder / "model", device=device, threads=1)
    model.use_adapter(folder / "runs" / "sft" / "adapter")
    options = replace(QUICK.rl, seed=seed, steps=steps, **VARIANTS[variant])
    lines = nybble.rl(model, Platformer(reply_tokens=2), folder / variant, options)
    result = evaluate(model, episodes=QUICK.evaluation_episodes)
    return {
        "seed": seed,
        "variant": variant,
        "steps": steps,
        **{name: result[name] for name in ("flag_rate", "reward", "invalid_rate")},
        "entropy": fmean(line["entropy"] for line in lines[-LAST_STEPS:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="starts found here are reused")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=QUICK.rl.steps)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="processes side by side")
    args = parser.parse_args()

    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        new = [seed for seed in args.seeds if not (args.out / str(seed) / "summary.json").exists()]
        for done in as_completed([pool.submit(start, args.out, s, args.device) for s in new]):
            print(json.dumps(done.result()), flush=True)
        runs = [
            pool.submit(run, args.out, seed, args.device, variant, args.steps)
            for seed in args.seeds
            for variant in VARIANTS
        ]
        for done in as_completed(runs):
            print(json.dumps(done.result()), flush=True)


if __name__ == "__main__":
    main()
