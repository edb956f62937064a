"""The demo's model learns the platformer alone, on several hosts, and on a Ray cluster.

    python bench/rollout_servers.py DEMO --out DIR [--steps N] [--ways sft local hosts ...]

DEMO is the folder of `nybble demo`. The hosts are namespaces of this machine. Wherever there are
servers, there are two, and one is killed half-way. Prints a JSON line for each way.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack, closing
from hashlib import sha256
from pathlib import Path
from statistics import fmean

from hosts import NYBBLE, Host

import nybble
from nybble.games.platformer import evaluate

WAYS = ("sft", "local", "hosts", "hosts-ahead", "ray-ahead")
CPU = ("--device", "cpu", "--threads", 1)
CACHE = "--max-total-tokens=65536"
RECIPE = (
    *("--env", "platformer", "--reply-tokens", 2, "--prompts", 4, "--samples", 8),
    *("--temperature", 1.7, "--learning-rate", 6e-4, "--decay", "linear", "--no-recompute"),
)


def train(way: str, demo: Path, out: Path, steps: int) -> list[dict[str, float]]:
    out.mkdir(parents=True)
    flags: list[object] = ["--rollout-ahead"] if way.endswith("ahead") else []
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        hub = victim = stack.enter_context(closing(Host()))
        if way.startswith("hosts"):
            for number in (1, 2):
                victim = stack.enter_context(closing(Host(hub, number, hidden=out)))
                flags += ["--rollout-url", victim.serve(demo / "model", (*CPU, CACHE))]
        elif way.startswith("ray"):
            flags += ["--ray", hub.start_ray(home, 3), "--rollout-servers", 2]
            flags += [f"--rollout-flags={CACHE}"]
        job = ("rl", demo / "model", "--adapter", demo / "runs/sft", "--steps", steps, *RECIPE)
        trainer, lines = hub.start(*NYBBLE, *job, *CPU, "--out", out, "--json", *flags), []
        for line in trainer.stdout or ():
            lines.append(json.loads(line))
            if len(lines) == steps // 2 and way != "local":
                victim.kill("serve")
        if trainer.wait():
            raise SystemExit(f"the run {way} failed")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    args = parser.parse_args()
    demo = args.demo.resolve()
    for way in args.ways:
        out = demo / "runs/sft" if way == "sft" else args.out.resolve() / way
        figures: dict[str, object] = {"way": way}
        if way != "sft":
            lines = train(way, demo, out, args.steps)
            figures["fewest_servers"] = min(line.get("servers", 0) for line in lines)
            figures["logprob_gap"] = max(line["logprob_gap"] for line in lines)
            figures["corrected"] = fmean(line["corrected"] for line in lines)
            figures["seconds"] = round(sum(line["seconds"] for line in lines), 1)
        model = nybble.Model(demo / "model", adapter=out, device="cpu", threads=1)
        figures["flag_rate"] = evaluate(model)["flag_rate"]
        weights = (out / "adapter/adapter_model.safetensors").read_bytes()
        print(json.dumps(figures | {"adapter": sha256(weights).hexdigest()[:12]}), flush=True)


if __name__ == "__main__":
    main()
