"""Ways to use each sample of tests/stored, in a copy of a release's folder that is the current one.

Each gives numbers that depend on all that the sample holds.
"""

import json
from functools import partial
from pathlib import Path

from tiny import read_rows
from typer.testing import CliRunner

import nybble
from nybble.cli.commands import app

EXACT = ("--device", "cpu", "--precision", "f32", "--threads", "1")
ROW = list(range(20, 300, 23))


def command(line):
    result = CliRunner().invoke(app, [*line.split(), *EXACT], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def load(model, adapter=None):
    return nybble.Model(model, adapter=adapter, device="cpu", precision="f32", threads=1)


def scores(model, adapter=None):
    return load(model, adapter).score([ROW])[0]


def resumed(name, run, result):
    """Two more steps, so that the weights that they leave depend on the optimizer's state."""
    command(f"{name} --config {run}/options.toml --resume --steps 4")
    return [line["loss"] for line in read_rows(Path(run, "metrics.jsonl"))] + scores(*result)


def pruned_from_statistics():
    command("prune modelopt --statistics pruned --keep 2 --out smaller")
    return json.loads(Path("smaller/pruning.json").read_text())["kept"]["1"] + scores("smaller")


def learner_goes_on():
    model = load("modelopt", "learner")
    learner = nybble.Learner(model, resume=True)
    learner.forward_backward([nybble.Reply([30, 31], [32, 33])], [1.0])
    learner.step(0.02)
    return [learner.steps, *model.score([ROW])[0]]


READINGS = {
    "modelopt checkpoint": partial(scores, "modelopt"),
    "compressed-tensors checkpoint": partial(scores, "compressed"),
    "pruned checkpoint": partial(scores, "pruned"),
    "distilled checkpoint": partial(scores, "distilled"),
    "adapter": partial(scores, "modelopt", "sft/adapter"),
    "adapter with shared factors": partial(scores, "modelopt", "sft-shared/adapter"),
    "sft run": partial(resumed, "sft", "sft", ("modelopt", "sft")),
    "sft run with bf16 state": partial(resumed, "sft", "sft-shared", ("modelopt", "sft-shared")),
    "rl run": partial(resumed, "rl", "rl", ("modelopt", "rl")),
    "distill run and teacher's logits": partial(resumed, "distill", "distilled", ("distilled",)),
    "expert statistics": pruned_from_statistics,
    "learner": learner_goes_on,
}
